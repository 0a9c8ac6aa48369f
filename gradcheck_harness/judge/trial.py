"""The trial of a case: does its graphed run give the same numbers as its reference?"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

from ..core.case import Case
from ..core.errors import Unsupported
from ..core.failure import (
    Failure,
    NoReplay,
    NoStep,
    Unstable,
    UseAfterFree,
    WrongNumbers,
)
from ..core.gaps import Gap
from ..core.reference import GRAPHED, Reference, Run
from ..core.results import CaseResult, Compared, TensorRow
from ..core.wording import on_rank, some_of
from ..core.workload import failed
from ..record.exceptions import Raised
from ..record.recorder import PAIRED_ROLES, Request
from ..record.recording import Recording, compared_tensors
from . import alignment, blame, compare, pairing
from .compare import Difference
from .diagnosis import Explainer, diagnose
from .listing import listed_steps, losses_of
from .repeats import Failing, Repeats
from .trainer import PlannedRun, Trainer

_MOST_SITES = 4  # Each place of capture that is tested costs one more run.


class Trial:
    """Judges one case. It records both runs, and then as many more as explain a difference."""

    def __init__(
        self, trainer: Trainer[Any], case: Case, passed: CaseResult, method: Reference
    ) -> None:
        """`passed` is a bare passing result for the case, which the trial fills in."""
        self._trainer, self._case, self._passed, self._method = trainer, case, passed, method
        self._request = replace(trainer.first_request(case), compares_graphs=method.subject.graphs)
        self._repeated_draw = ""
        """The site of a graph whose replays repeat their random numbers."""
        self._unrepeatable: set[str] = set()
        self._reference: Recording
        self._graphed: Recording
        self.poisoned = False
        """Whether a run has left this process unfit for another case."""
        self.reference_digest = ""
        """A hash of the numbers in the reference's first run, once that has ended."""

    def judge(self) -> CaseResult:
        """Return the result, or raise `Raised` or `Unsupported`."""
        self._reference, self._graphed = self._comparable_runs()
        may_reseed = True
        while first := self._first_wrong(self._reference, self._graphed):
            if may_reseed and alignment.streams_differ(self._reference, self._graphed, first):
                may_reseed = False
                self._reseed()
            elif result := self._verdict_on_difference(first):
                return result
        if self._method.subject.graphs:
            return self._verdict_on_equal_runs()
        other_steps = alignment.other_steps(self._reference, self._graphed)
        return failed(self._passed, other_steps) if other_steps else self._passed

    def agrees(self) -> bool:
        """Return only whether the runs are equal, without looking into a difference."""
        runs = self._reference, self._graphed = self._comparable_runs()
        if (first := self._first_wrong(*runs)) and alignment.streams_differ(*runs, first):
            self._reseed()
        return not self._first_wrong(self._reference, self._graphed)

    def _case_of(self, run: Run) -> Case:
        return self._case if run.graphs else self._method.case_for(self._case)

    def _record(self, run: Run, request: Request, **changes: Any) -> Recording:
        return self._trainer.record(self._case_of(run), run, replace(request, **changes))

    def _ask(self, request: Request, run: Run = GRAPHED, **changes: Any) -> Recording | None:
        """Repeat a run to gather evidence. If it fails, the verdict stands without it."""
        if changes["question"] in self._trainer.questions:
            try:
                return self._record(run, request, **changes)
            except (Raised, Unsupported):
                self.poisoned = True
        return None

    def _comparable_runs(self) -> tuple[Recording, Recording]:
        parts = self._method.run, self._method.subject
        runs = [PlannedRun(self._case_of(run), run, self._request) for run in parts]
        with closing(self._trainer.record_all(runs)) as recordings:
            reference = next(recordings)
            _raise_if(None if reference.steps else NoStep(run=self._method.name), reference)
            self.reference_digest = self.reference_digest or reference.training_digest()
            graphed = next(recordings)
        _raise_if(alignment.other_beginning(reference, graphed, parts[1]), graphed)
        if self._method.subject.graphs:
            _raise_if(self._trainer.why_incomparable(reference, graphed), graphed)
        if not (common := alignment.common_steps(reference, graphed)):
            _raise_if(alignment.other_steps(reference, graphed), graphed)
        reference.end_at(common)
        graphed.end_at(common)
        reference.ignored = pairing.used_by_one_run(reference, graphed) | self._unrepeatable
        return reference, graphed

    def _reseed(self) -> None:
        """Record both runs again with a new seed at each step, unless that would hide a fault."""
        self._request = replace(self._request, reseed=True)
        runs = self._comparable_runs()
        if (site := alignment.repeated_draw(*runs)) and not self._first_wrong(*runs):
            self._request, self._repeated_draw = replace(self._request, reseed=False), site
        else:
            self._reference, self._graphed = runs

    def _first_wrong(self, reference: Recording, other: Recording) -> Difference | None:
        return next(compare.wrong_tensors(reference, other, self._case.tolerance), None)

    def _listed_steps(self) -> list[int]:
        steps = self._reference.steps
        return listed_steps(steps, (row for _, row in self._differences(steps)))

    def _differences(self, steps: Sequence[int]) -> "chain[Difference]":
        runs, tolerance = (self._reference, self._graphed), self._case.tolerance
        return chain.from_iterable(compare.differences(*runs, step, tolerance) for step in steps)

    def _compared(self, listed: list[int]) -> tuple[CaseResult, list[Difference]]:
        """Return a result without a verdict for these steps, and the differences in them."""
        reference, graphed, found = self._reference, self._graphed, list(self._differences(listed))
        # State that differs before the first step, to no effect, was not really compared.
        idle = {key[:3] for key in compare.suspects(reference, graphed, 1)}
        idle -= {key[:3] for key, _ in found}
        tensors = compared_tensors(reference, graphed, {key for key, _ in found})
        rows, ranks = [row for _, row in found], len(graphed.remarks)
        is_inexact = rows and all(row.status == "ok" for row in rows)
        inexact = f"Equal within the tolerance of {self._case.tolerance}, not exactly."
        result = replace(
            self._passed,
            reason=inexact if is_inexact else "",
            ranks=ranks,
            tensors=[t for t in tensors if (t.name, t.kind, t.rank) not in idle],
            differences=rows,
            listed_steps=listed if len(listed) < len(reference.steps) else [],
            replays={
                on_rank(part, rank, ranks): count
                for rank, remarks in enumerate(graphed.remarks)
                for part, count in remarks.replays.items()
            },
        )
        return result, found

    def _verdict_on_equal_runs(self) -> CaseResult:
        reference, graphed = self._reference, self._graphed
        result, _ = self._compared(self._listed_steps())
        if failure := (
            alignment.other_steps(reference, graphed)
            or self._trainer.why_worthless(reference, graphed, None)
            or self._freed_memory()
            or alignment.why_unproved(graphed)
        ):
            return failed(result, failure)
        gaps = self._unrelated_graphs() + pairing.unrepeatable_gaps(self._unrepeatable)
        result = self._trainer.describe_pass(result, reference, graphed, self._request.reseed)
        ranks = [*reference.remarks, *graphed.remarks]
        sentences = dict.fromkeys([result.reason, *(note for rank in ranks for note in rank.notes)])
        result = replace(result, reason=" ".join(sentences).strip())
        return result.with_gaps([*(gap for rank in ranks for gap in rank.gaps), *gaps])

    def _freed_memory(self) -> Failure | None:
        if not any(remarks.stray_write for remarks in self._graphed.remarks):
            return None
        traced = self._ask(Request(), question="frees") or self._graphed
        return next(
            UseAfterFree(rank=rank, **remarks.stray_write._asdict())
            for recording in (traced, self._graphed)
            for rank, remarks in enumerate(recording.remarks)
            if remarks.stray_write
        )

    def _unrelated_graphs(self) -> list[Gap]:
        """Return a gap for each site whose graphs affect nothing. Raise if that holds for all."""
        ranks = self._graphed.remarks
        sites = list(dict.fromkeys(site for rank in ranks for site in rank.unproved_graphs))
        tested, untested = sites[:_MOST_SITES], sites[_MOST_SITES:]
        unrelated = [site for site in tested if not self._depends_on(site)]
        if tested and unrelated == tested and not any(rank.any_graph_trains for rank in ranks):
            _raise_if(NoReplay(unrelated_site=unrelated[0]), self._graphed)
        texts = [
            f"Nothing that was compared depends on the graphs captured at {s}." for s in unrelated
        ]
        if untested:
            texts.append(
                f"Whether anything depends on the graphs of {some_of(untested)} was not tested."
            )
        return [Gap("unrelated graph", text) for text in texts]

    def _depends_on(self, site: str) -> bool:
        """Return whether the comparison fails if the graphs captured at `site` do nothing."""
        try:
            without = self._record(GRAPHED, self._request, skipped_graphs=site)
        except Raised:
            return True
        wrong = compare.wrong_tensors(self._reference, without, self._case.tolerance)
        has_all_steps = len(without.steps) >= len(self._reference.steps)
        return not has_all_steps or any(key.role != "loose" for key, _ in wrong)

    def _verdict_on_difference(self, first: Difference) -> CaseResult | None:
        """Return the verdict, or None if the first wrong value proves to be unrepeatable."""
        runs, trainer = (self._reference, self._graphed), self._trainer
        bare = replace(self._passed, ranks=len(self._graphed.remarks))
        listed, row = self._listed_steps(), first.row
        if failure := trainer.why_worthless(*runs, first) or self._only_freed_state(listed):
            return failed(self._compared(listed)[0], failure)
        tensor = Compared(row.tensor, row.kind, row.step, row.rank, first_step=row.step)
        with_first_row = replace(bare, tensors=[tensor], differences=[row], listed_steps=[row.step])
        has_graphs = self._method.subject.graphs
        early = trainer.why_other_training(*runs, first) if has_graphs else None
        if early and self._method.of_settings:  # The trial of the settings repeats the runs.
            return failed(with_first_row, early)
        if trainer.is_brief():
            wrong = WrongNumbers(
                tensor_kind=row.kind, symptom="wrong values", rank=row.rank, tensor=row.tensor
            )
            return failed(with_first_row, early or wrong)
        request, listed = trainer.plan_repeat(self._request, runs, listed, row.step)
        failing = Failing(self._case, self._method, *runs, first)
        repeats = Repeats(trainer, failing, request, partial(setattr, self, "poisoned", True))
        self._leave_out_unrepeatable(repeats.reference)
        if failure := self._instability(repeats.reference, request):
            return failed(self._compared(listed)[0] if self._request.whole else bare, failure)
        if first.key.role in PAIRED_ROLES and self._is_unrepeatable(first):
            return None
        result = failed(bare, early) if early else self._diagnosed(first, repeats, request, listed)
        other = trainer.reconsider(result, runs, partial(self._ask, self._request))
        return failed(result if other.concerns_graphs else bare, other) if other else result

    def _leave_out_unrepeatable(self, repeat: Recording) -> None:
        """Stop comparing the state and the logged values in which a repeated reference differs."""
        self._unrepeatable |= pairing.unrepeatable(self._reference, repeat, self._case.tolerance)
        self._reference.ignored = {*self._reference.ignored, *self._unrepeatable}

    def _is_unrepeatable(self, first: Difference) -> bool:
        """Return whether some state or a logged value differs even without graphs.

        A tensor from `torch.empty`, such as a replay buffer, may be only partly written. A GPU's
        allocator gives two eager runs the same leftovers there, and the graphed run others. So the
        reference is repeated with other leftovers. That run counts only if it trains the same.
        """
        if first.key.stem in self._unrepeatable:
            return True
        request = replace(self._request, last_step=first.row.step)
        if not (again := self._ask(request, self._method.repeat, question="unwritten")):
            return False
        wrong = compare.wrong_tensors(self._reference, again, self._case.tolerance)
        if all(key.role in PAIRED_ROLES for key, _ in wrong):
            self._leave_out_unrepeatable(again)
        return first.key.stem in self._unrepeatable

    def _only_freed_state(self, listed: list[int]) -> Failure | None:
        """Return the failure if all that differs is state whose memory a graph has written to."""
        is_state = (key.role in ("initial", "attribute") for key, _ in self._differences(listed))
        return self._freed_memory() if all(is_state) else None

    def _instability(self, repeat: Recording, request: Request) -> Failure | None:
        """Return the failure if the reference's second run differs from its first."""
        reference, tolerance = self._reference, self._case.tolerance
        lines = "; ".join(dict.fromkeys(line for rank in repeat.remarks for line in rank.unseeded))
        if failure := alignment.other_beginning(reference, repeat, self._method.repeat):
            return failure
        if start := alignment.other_start(reference, repeat):
            return Unstable(tensor=start.tensor, rank=start.rank, unseeded_lines=lines)
        if not (first := self._first_wrong(reference, repeat)):
            return None
        if not self._request.whole:  # The first run kept no tensors to measure the drift by.
            reference = self._record(self._method.repeat, request)
            reference.ignored = self._reference.ignored
        drift = [
            row
            for _, row in compare.wrong_tensors(reference, repeat, tolerance)
            if row.max_abs_error is not None or row.status != "mismatch"
        ]
        return Unstable(
            step=first.row.step,
            rank=first.row.rank,
            tensor=first.row.tensor,
            tensor_kind=first.row.kind,
            first_drift=_largest_error([row for row in drift if row.step == first.row.step]),
            largest_drift=_largest_error(drift),
            unseeded_lines=lines,
        )

    def _diagnosed(
        self, first: Difference, repeats: Repeats, request: Request, listed: list[int]
    ) -> CaseResult:
        """Return the result of wrong numbers, with each tensor's diagnosis and any known cause."""
        repeat, watched, step = repeats.reference, repeats.graphed, first.row.step
        if not self._request.whole:  # Only digests were kept, so take the tensors from the reruns.
            watched = watched or self._record(self._method.subject, request)
            self._reference = self._reference.with_tensors_of(repeat)
            self._graphed = self._graphed.with_tensors_of(watched)
        reference, graphed = self._reference, self._graphed
        watched = watched or graphed
        result, found = self._compared(listed)
        rank, right_ranks = blame.first_rank(repeat, watched, result.wrong)
        found.sort(key=lambda difference: (difference.row.step, difference.row.rank != rank))

        @cache
        def overwrites_in(step: int) -> Recording:
            asked = self._ask(Request(about=[step], last_step=step), question="overwrites")
            return asked or Recording(result.ranks)

        failure, rows = diagnose(
            found,
            Explainer(
                reference, graphed, repeat, overwrites_in, self._trainer.rounding_unit(self._case)
            ),
        )
        knock_on = f"knock-on: only rank {rank}'s own gradients were wrong"
        rows = [
            row._replace(diagnosis=knock_on)
            if row.rank in right_ranks and row.step == step
            else row
            for row in rows
        ]
        failure = blame.with_mistake(failure, watched, repeat, (rows[0].step, step))
        if self._repeated_draw:
            failure = replace(failure, mistake="repeated draw", place=self._repeated_draw)
        all_wrong = compare.wrong_tensors(reference, graphed, self._case.tolerance)
        failure = replace(
            failure,
            only_state=all(row.kind in ("state", "output") for _, row in all_wrong),
            other_draws=alignment.streams_differ(reference, graphed, first),
        )
        failure = self._trainer.explain(failure, reference, graphed, first)
        result = replace(result, differences=rows, losses=losses_of(repeat, watched))
        cause, no_origin = repeats.origin(failure.rank)
        failure = replace(failure, no_origin=no_origin)
        if cause and not no_origin:
            failure = blame.with_origin(failure, cause.origin, repeats.is_onset_tolerated)
        return (
            self._trainer.with_cause(result, failure, cause) if cause else failed(result, failure)
        )


def _raise_if(failure: Failure | None, run: Recording) -> None:
    """If there is a failure, end the trial with it and with the run's last output."""
    if failure:
        raise Raised(failure, run.output, len(run.remarks))


def _largest_error(rows: Sequence[TensorRow]) -> float | None:
    """Return the largest relative error, or None if there is none or if one is not finite."""
    sizes = [row.rel_error for row in rows if row.rel_error is not None]
    return max(sizes) if sizes and len(sizes) == len(rows) else None
