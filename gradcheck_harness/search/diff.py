"""Running the same cases on two versions of a project, and finding an example of each change."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from ..core.case import Case
from ..core.gaps import Gap
from ..core.ids import case_id
from ..core.results import CaseResult, RunInfo
from ..core.workload import workload_of
from ..process.confirm import Outcome
from ..process.pool import Pool
from ..report.changes import SHOWN_EXAMPLES, Comparison, Example, Pair, Side, classify
from .changed_lines import WatchedStatements, changed_statements, differs_in_code
from .known_defects import known_defects
from .projects import Project, Version
from .shrink import shrink

_SHRUNK = 3


class DiffRun:
    """Compares two versions. Each side is judged against its own reference."""

    def __init__(
        self, pool: Pool, project: Project, cases: Sequence[Case], base: str, head: str
    ) -> None:
        """The pool must have prepared the cases on both versions."""
        self._pool, self._project = pool, project
        self.cases = list(cases)
        """The cases without a version. `run` appends the controls that it finds necessary."""
        self._base, self._head = (
            project.version(pool, project.on(cases[0], n)) for n in (base, head)
        )
        self._removed, self._added = changed_statements(self._base, self._head)
        self._changed_files = [
            path
            for path in project.changed_paths(self._base.files, self._head.files)
            if differs_in_code(self._base, self._head, path)
        ]
        self._has_own_references = self._base.reference_code != self._head.reference_code
        self.results: dict[Case, CaseResult] = {}
        """The latest result of each case that has finished, on either version."""
        self._controls: dict[Case, list[Case | None]] = {}
        """Each case's layout controls, with None in place of a control that cannot run."""

    def run(self, on_result: Callable[[CaseResult], None]) -> None:
        """Run every case on both versions. Ctrl-C keeps the results so far.

        A case whose runs are programs is checked only briefly, until `explain` picks it.
        """
        pool, lines_run = self._pool, dict[Case, frozenset[tuple[str, int]]]()
        pool.watched_lines = lambda case: self._watched(case).wanted()
        pool.scheduler.on_lines = lines_run.__setitem__

        def check(cases: list[Case], report: Callable[[CaseResult], None]) -> None:
            both = dict.fromkeys(own for case in cases for own in self._on_both(case))
            for is_quick in True, False:
                chosen = pool.batches(case for case in both if _is_quick(case) == is_quick)
                with closing(pool.run(chosen, confirm=is_quick)) as outcomes:
                    for case, result in outcomes:
                        self.results[case] = result
                        if result.status == "pass":
                            self._watched(case).note(lines_run.pop(case, frozenset()))
                        report(result)

        with suppress(KeyboardInterrupt):
            check(self.cases, on_result)
            check(self._add_layout_controls(), lambda _: None)
        pool.watched_lines = lambda _: {}
        # A case that fails alike on both sides would hide a new fault, so its lines do not count.
        for pair in (pair for pair in self._pairs() if pair.change != "same"):
            for case in self._on_both(pair.case):
                self._watched(case).note(lines_run.get(case, frozenset()))

    def _add_layout_controls(self) -> list[Case]:
        """Add and return the controls of the cases whose failures depend on memory layout."""
        for case, before, after, _ in self._pairs():
            if changes := workload_of(case).layout_controls(case, before, after):
                self._controls[case] = [case.changed(change) for change in changes]
        controls = dict.fromkeys(control for own in self._controls.values() for control in own)
        added = [control for control in controls if control and control not in self.cases]
        self.cases += added
        return added

    def _is_cleared_by_controls(self, case: Case) -> bool:
        """Return whether the case has layout controls, and each of them passes on HEAD."""
        results = [
            self.results.get(self._project.on(control, self._head.name)) if control else None
            for control in self._controls.get(case, ())
        ]
        return bool(results) and all(result and result.status == "pass" for result in results)

    def _watched(self, case: Case) -> WatchedStatements:
        return self._added if case.value(self._project.axis) == self._head.name else self._removed

    def comparison(self, info: RunInfo, optional: Collection[Case]) -> Comparison:
        """Return the results so far. An `optional` case counts only if a side has a verdict."""
        pairs = self._pairs()
        running = self._project.changed_paths(self._base.running, self._head.running)
        return Comparison(
            base=self._side(self._base),
            head=self._side(self._head),
            axis=self._project.axis,
            info=info,
            pairs=[
                pair
                for pair in pairs
                if pair.case not in optional or pair.base.has_verdict or pair.head.has_verdict
            ],
            not_run=len(self.cases) - len(pairs),
            changed_statements=len(self._removed) + len(self._added),
            unreached=[*self._added.unreached(False), *self._removed.unreached(True)],
            untraced_files=[
                path for path in running if path in self._head.running and not path.endswith(".py")
            ],
            shared_installation=self._shared_installation(),
            has_own_references=self._has_own_references,
            examples=self._examples({key: group[0] for key, group in self._groups().items()}, {}),
        )

    def explain(self, info: RunInfo, optional: Collection[Case]) -> Comparison:
        """Return the comparison after confirming, shrinking and naming its examples."""
        self._check_examples_in_full()
        groups = self._groups()
        chosen = {key: group[0] for key, group in groups.items()}
        new = [key for key, pair in chosen.items() if pair.change == "new" and _is_quick(pair.case)]
        smallest = shrink(self._pool, [self._failing_side(chosen[key]) for key in new[:_SHRUNK]])
        before = self._pool.results(self._project.on(case, self._base.name) for case, _ in smallest)
        for key, (case, result) in zip(new, smallest, strict=False):
            # A shrunk case that also fails on BASE shows an old defect, and not the new one.
            if (on_base := before[self._project.on(case, self._base.name)]).status == "pass":
                chosen[key] = Pair(self._project.on(case, None), on_base, result, "new")
        shown = _shown(chosen.values())
        known = known_defects(self._pool, map(self._failing_side, shown))
        return replace(self.comparison(info, optional), examples=self._examples(chosen, known))

    def _on_both(self, case: Case) -> tuple[Case, Case]:
        return self._project.on(case, self._base.name), self._project.on(case, self._head.name)

    def _shared_installation(self) -> str:
        base, head = self._base, self._head
        return (
            head.installation
            if base.installation == head.installation and base.name != head.name
            else ""
        )

    def _side(self, version: Version) -> Side:
        not_running = self._not_running(version)
        return Side(version.name, version.what_runs, not_running, version.advice, version.is_misfit)

    def _not_running(self, version: Version) -> list[str]:
        """Return the changed files that do not run as this version has them."""
        if not (self._base.files and self._head.files):  # One side is a lone file.
            return list(version.unused)
        return [
            path
            for path in self._changed_files
            if version.running.get(path) != version.files.get(path)
            or not (path in self._base.files or path in self._head.files)
        ]

    def _pairs(self) -> list[Pair]:
        head = self._head
        # Emulated graphs never call compiled code, so they can miss only Python.
        missing = (
            p for p in self._not_running(head) if p.endswith(".py") or self._pool.sources.has_gpu
        )
        is_partial = head.is_users and any(path in head.files for path in missing)
        pairs = []
        for case in self.cases:
            before, after = map(self.results.get, self._on_both(case))
            if before and after:
                change = classify(before, after, self._has_own_references, is_partial)
                is_same = self._is_cleared_by_controls(case)
                pairs.append(Pair(case, before, after, "same" if is_same else change))
        return pairs

    def _groups(self) -> dict[object, list[Pair]]:
        """Group the pairs by change and cause: large groups first, and simple cases first."""
        groups: dict[object, list[Pair]] = {}
        for pair in sorted(self._pairs(), key=_complexity):
            if pair.is_worth_showing:
                # A brief check does not find the cause, so such a case stays on its own.
                cause = pair.failing.failure if _is_quick(pair.case) else pair.case
                groups.setdefault((pair.change, cause), []).append(pair)
        return dict(sorted(groups.items(), key=lambda item: -len(item[1])))

    def _check_examples_in_full(self) -> None:
        """Repeat the brief checks that the comment will show, to confirm and trace each failure."""
        done: set[Case] = set()
        while due := [
            case
            for pair in _shown(group[0] for group in self._groups().values())
            for case in self._on_both(pair.case)
            if not _is_quick(case) and case not in done and self.results[case].failure
        ]:
            done.update(due)
            for case, result in self._pool.results(due).items():
                text = f"{result.case} failed once, and then passed: {self.results[case].reason}"
                flaky = [Gap("flaky case", text)] if result.status == "pass" else []
                self.results[case] = result.with_gaps(flaky)

    def _failing_side(self, pair: Pair) -> Outcome:
        version = self._base if pair.change == "fixed" else self._head
        return self._project.on(pair.case, version.name), pair.failing

    def _examples(self, chosen: dict[object, Pair], known: dict[Case, str]) -> list[Example]:
        groups, examples = self._groups(), []
        for key, pair in chosen.items():
            example = Example(pair, len(groups[key]), known.get(self._failing_side(pair)[0], ""))
            if pair.change != "fixed":
                origin = pair.head.origin
                example = example._replace(
                    changed_line=self._added.line_in(pair.head),
                    changed_file=self._added.file_defining(origin.module_class) if origin else "",
                )
            examples.append(example)
        return examples


def _is_quick(case: Case) -> bool:
    """Return whether a full check of the case costs little more than a brief one."""
    return workload_of(case).trains_in_worker


def _complexity(pair: Pair) -> tuple[int, ...]:
    return pair.case.processes, len(case_id(pair.case)), pair.case.cost


def _shown(pairs: Iterable[Pair]) -> list[Pair]:
    """Return the first few pairs of each kind of change, as the comment shows them."""
    by_change: dict[str, list[Pair]] = {}
    for pair in pairs:
        by_change.setdefault(pair.change, []).append(pair)
    return [pair for own in by_change.values() for pair in own[:SHOWN_EXAMPLES]]
