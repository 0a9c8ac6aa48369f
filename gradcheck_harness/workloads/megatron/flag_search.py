"""Finding the flags that make a job fail, by running variants of it side by side."""

from collections.abc import Iterator, Sequence

from ...core.case import Change
from ...core.results import CaseResult
from ...core.workload import fails_alike
from ...process.pool import Pool
from .case import MegatronCase
from .jobs import graphs, names
from .jobs.refusals import refusals
from .jobs.sizes import PARALLELISM
from .simpler import optional_parts, uncompiled, with_impl, without

_INSTALLED = "with --graph-source installed"
_OF_DATA_PARALLELISM = (
    "--use-distributed-optimizer",
    names.GRAD_OVERLAP,
    names.PARAM_OVERLAP,
)
_MOST_EARLY_SUSPECTS = 2


class FlagSearch:
    """The search for one failing job. The pool remembers results, so no variant runs twice."""

    def __init__(
        self,
        pool: Pool,
        case: MegatronCase,
        failure: CaseResult,
        smallest: MegatronCase | None = None,
    ) -> None:
        """`smallest` is given if the job has already been reduced."""
        self._pool, self._case, self._failure, self._smallest = pool, case, failure, smallest
        assert failure.failure is not None
        self._setting = failure.failure.setting
        self._is_due_to_graphs = failure.failure.concerns_graphs and not self._setting

    @property
    def smallest(self) -> MegatronCase:
        """A job that fails in the same way, and from which no single flag can be removed."""
        self._smallest = self._smallest or self._reduced(self._on_fewest_ranks())
        return self._smallest

    def confirmed(self) -> tuple[MegatronCase, CaseResult]:
        """Check the smallest job in full, and fall back on the given one if it fails otherwise."""
        case = self.smallest
        shown = self._pool.results([case])[case] if case != self._case else self._failure
        if not fails_alike(shown, self._failure):
            self._smallest, shown = self._case, self._failure
        return self.smallest, shown

    def cause(self) -> str:
        """Return a sentence that names the one flag without which the job passes, if there is one.

        If a flag causes the failure without graphs, the verdict has already named it.
        """
        ways = [] if self._setting else self._passing(self._removals() | self._other_source())
        is_sole_cause = len(ways) == 1 and ways != [_INSTALLED]
        return f"Cause: {ways[0].removeprefix('without ')}." if is_sole_cause else ""

    def ways_out(self) -> list[str]:
        """Return a phrase, such as "without --fp8-format", for each change that makes it pass."""
        changes, case = self._removals(), self._case
        others = graphs.IMPLS if self._is_due_to_graphs and case.megatron_job else ()
        for impl in (impl for impl in others if impl != case.impl):
            needs = impl == "full_iteration" and names.NO_NAN_CHECK not in case.job.flags
            also = f" {names.NO_NAN_CHECK}" if needs else ""
            changes[f"with {names.IMPL} {impl}{also}"] = with_impl(case, impl)
        return self._passing(changes | self._other_source())

    def summary(self, ways: Sequence[str]) -> str:
        """Return the sentences on the changes that make the job pass, and on the smallest job."""
        flags = " ".join(optional_parts(self.smallest).values())
        needs = (
            f"The fewest flags that still fail, beside sizes and graphs: {flags}."
            if flags
            else "It still fails with only the flags for sizes and graphs."
        )
        if not ways:
            return f"{needs} No single change that was tried makes the job pass."
        return f"The job passes {', or '.join(ways)}. {needs}"

    def _on_fewest_ranks(self) -> MegatronCase:
        """Return the cheapest variant that still fails. With fewer ranks, more run at once."""
        case = self._case
        kinds = {name for name in optional_parts(case) if name in PARALLELISM}
        one_rank = self._without(case, *kinds) or case
        cheapest = uncompiled(self._without(one_rank, *_OF_DATA_PARALLELISM) or one_rank)
        if self._explore(cheapest):
            return cheapest
        one_kind = (self._without(case, *kinds - {kind}) or case for kind in sorted(kinds))
        variants = [one_rank, *map(uncompiled, one_kind)]
        self._pool.results(variants, confirm=False)
        return next(filter(self._fails, sorted(variants, key=lambda c: c.processes)), case)

    def _reduced(self, case: MegatronCase) -> MegatronCase:
        """Remove groups of flags, and halve the groups when none can go (delta debugging)."""
        least_groups = 2
        while parts := optional_parts(case):
            self._explore(case, least_groups)
            groups = self._groups(case, least_groups)
            removable = [g for g in groups if self._fails(self._without(case, *g))]
            if removable:
                case = next(self._without_groups(case, removable, groups))
            elif len(groups) == len(parts):
                break
            else:
                least_groups = 2 * len(groups)
        return case

    def _without_groups(
        self, case: MegatronCase, removable: list[list[str]], groups: list[list[str]]
    ) -> Iterator[MegatronCase]:
        """Yield failing jobs without all the removable groups, half of them, or only the first."""
        suspects = [
            part for group in groups if self._passes(self._without(case, *group)) for part in group
        ]
        # The job itself will be tried without each suspect, so let that run beside this round.
        is_few = len(suspects) <= _MOST_EARLY_SUSPECTS and not self._setting
        early = [self._without(self._case, part) for part in suspects if is_few]
        for count in (len(removable), len(removable) // 2 or 1, 1):
            smaller = self._without(case, *(part for group in removable[:count] for part in group))
            if smaller and self._explore(smaller, also=early):
                yield smaller

    def _explore(
        self, case: MegatronCase, least_groups: int = 2, also: Sequence[MegatronCase | None] = ()
    ) -> bool:
        """Return whether a job fails. Beside it, run the variants that would be needed next."""
        variants = [self._without(case, *group) for group in self._groups(case, least_groups)]
        self._pool.results(filter(None, [*also, case, *variants]), confirm=False)
        return self._fails(case)

    def _groups(self, case: MegatronCase, least: int) -> list[list[str]]:
        """Split a job's optional parts into as many groups as can run at once beside it."""
        parts = list(optional_parts(case))
        count = min(len(parts), max(least, self._pool.jobs // case.processes - 1))
        return [
            parts[n * len(parts) // count : (n + 1) * len(parts) // count] for n in range(count)
        ]

    def _without(self, case: MegatronCase, *parts: str) -> MegatronCase | None:
        """Return the job without these parts, or None if it is no simpler or cannot run."""
        smaller = case.changed(without(case, set(parts)))
        if not smaller or len(optional_parts(smaller)) >= len(optional_parts(case)):
            return None
        return None if {*refusals(smaller.job.flags)} - {*refusals(case.job.flags)} else smaller

    def _result(self, case: MegatronCase) -> CaseResult:
        return self._pool.results([case], confirm=False)[case]

    def _fails(self, case: MegatronCase | None) -> bool:
        return case is not None and fails_alike(self._result(case), self._failure)

    def _passes(self, case: MegatronCase | None) -> bool:
        return case is not None and self._result(case).status == "pass"

    def _removals(self) -> dict[str, Change]:
        own = optional_parts(self._case)
        return {
            f"without {own[name]}": without(self._case, {name})
            for name in optional_parts(self.smallest)
            if name in own and self._without(self._case, name)
        }

    def _other_source(self) -> dict[str, Change]:
        return {_INSTALLED: {"graph_source": "installed"}} if self._case.megatron_job else {}

    def _passing(self, changes: dict[str, Change]) -> list[str]:
        cases = {
            text: new for text, change in changes.items() if (new := self._case.changed(change))
        }
        self._pool.results(cases.values(), confirm=False)
        return [text for text, case in cases.items() if self._passes(case)]
