"""The runs that repeat a failure with probes, and the check that the probes did not change it."""

from collections.abc import Callable, Collection
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from ..core.case import Case
from ..core.errors import Unsupported
from ..core.failure import NoOrigin
from ..core.reference import Reference, Run
from ..record.exceptions import Raised
from ..record.probes.events import Depth, Probing
from ..record.recorder import Key, Request
from ..record.recording import Recording
from . import compare
from .compare import Difference
from .origin.locate import Located, RankLogs, locate
from .trainer import PlannedRun, Trainer


class Failing(NamedTuple):
    """A case whose runs differ."""

    case: Case
    method: Reference
    reference: Recording
    graphed: Recording
    first: Difference
    """The first tensor that is wrong."""


class Search(NamedTuple):
    """What the probes have found."""

    found: Located | None
    no_origin: NoOrigin | None
    """Why no origin may be claimed. `found` then belongs to a failure with other values."""


class Repeats:
    """Repeats both runs of a failing case, to confirm the failure, measure it and find its origin.

    A program's runs are slow, so the runs that confirm and measure also carry the probes. They are
    made again without probes only if the probes have changed their numbers.
    """

    def __init__(
        self, trainer: Trainer[Any], failing: Failing, request: Request, poison: Callable[[], None]
    ) -> None:
        """`poison` is called if a run raises, which can leave the process unfit for other cases."""
        self._trainer, self._failing, self._request, self._poison = (
            trainer,
            failing,
            request,
            poison,
        )
        case, _, reference, graphed, first = failing
        self._depths = trainer.probe_depths(case, first)
        # Under a tolerance, the inputs of the first wrong step already differ.
        self._onset = next(compare.wrong_tensors(reference, graphed, 0), first)
        self._probed: dict[tuple[bool, Depth], Recording | None] = {}
        self._carries_probes = bool(self._depths) and trainer.has_slow_runs
        if self._carries_probes and trainer.can_overlap_runs():
            self._probe_side_by_side(self._depths[0])

    @cached_property
    def reference(self) -> Recording:
        """The second run of the reference. This raises `Raised` if that run fails."""
        probed = self._with_probes(False, self._depths[0]) if self._carries_probes else None
        if probed and self._repeats_reference(probed, self._failing.case.tolerance):
            return probed
        return self._trainer.record(*self._order(False, None))

    @cached_property
    def graphed(self) -> Recording | None:
        """A second graphed run that looks for mistakes, or None if the workload has no such run."""
        probed = self._with_probes(True, self._depths[0]) if self._carries_probes else None
        if probed and self._repeats_failure(probed):
            return probed
        return self._try(self._order(True, None)) if "mistakes" in self._trainer.questions else None

    def origin(self, suspect: int) -> Search:
        """Look for the failure's origin, at the first depth at which both runs can be probed."""
        for depth in self._depths:
            eager = self._with_probes(False, depth)
            if not eager or not self._repeats_reference(eager, 0, self._onset.row.step):
                continue
            graphed = self._with_probes(True, depth)
            if not graphed or not (logs := self._logs(eager, graphed)):
                continue
            if self._value(graphed) == self._value(self._failing.reference):
                return Search(None, "vanished")
            found = locate(logs, self._onset.row.step, suspect)
            if not self._repeats_failure(graphed):
                return Search(found, "changed")
            return Search(found, None if found else "no difference")
        return Search(None, "unprobed" if self._depths else None)

    @property
    def is_onset_tolerated(self) -> bool:
        """Whether the origin is that of an earlier difference, which is within the tolerance."""
        return self._onset.row.step < self._failing.first.row.step

    def _order(self, graphs: bool, depth: Depth | None) -> PlannedRun:
        case, method, *_ = self._failing
        run: Run = method.subject if graphs else method.repeat
        request = replace(self._request, question="mistakes" if graphs else "shares")
        if depth and (depth != self._depths[0] or not self._carries_probes):
            request = replace(
                request, question=None, whole=(), last_step=self._failing.first.row.step
            )
        request = replace(request, probing=depth and Probing(self._onset.row.step, depth))
        return PlannedRun(case if graphs else method.case_for(case), run, request)

    def _try(self, order: PlannedRun) -> Recording | None:
        try:
            return self._trainer.record(*order)
        except (Raised, Unsupported):
            self._poison()
            return None

    def _with_probes(self, graphs: bool, depth: Depth) -> Recording | None:
        if (graphs, depth) not in self._probed:
            self._probed[graphs, depth] = self._try(self._order(graphs, depth))
        return self._probed[graphs, depth]

    def _probe_side_by_side(self, depth: Depth) -> None:
        """Make both probed runs at once. A run that fails is made again alone, if needed."""
        both = self._trainer.record_all([self._order(graphs, depth) for graphs in (False, True)])
        with suppress(Raised, Unsupported), closing(both):
            for graphs, recording in zip((False, True), both, strict=True):
                self._probed[graphs, depth] = recording

    def _repeats_reference(self, run: Recording, tolerance: float, until: int = 0) -> bool:
        """Return whether an eager run gives the reference's numbers, up to any given step."""
        first = next(compare.wrong_tensors(self._failing.reference, run, tolerance), None)
        is_equal = first is None or 0 < until < first.row.step
        return is_equal and self._failing.first.row.step in run.steps

    def _repeats_failure(self, run: Recording) -> bool:
        """Return whether a graphed run first differs in the same step, and as before."""
        step = self._onset.row.step
        if self._failing.first.row.step not in run.steps:
            return False
        is_early = step > 1 and compare.suspects(self._failing.reference, run, step - 1)
        return not is_early and self._value(run) == self._value(self._failing.graphed)

    def _value(self, run: Recording) -> list[object]:
        """Return a run's checksums of the tensor that differs first."""
        key, row = self._onset
        digests = run.digests(row.step)
        found = (digests.get(own) for own in (key, key._replace(role="later")))
        return [digest and digest[:2] for digest in found]

    def _logs(self, eager: Recording, graphed: Recording) -> list[RankLogs]:
        """Return each rank's logs, or an empty list unless all are complete."""
        reference, step = self._failing.reference, self._onset.row.step
        wrong: Collection[Key] = compare.suspects(reference, self._failing.graphed, step)
        digests, logs = reference.digests(step), []
        for rank, (ours, theirs) in enumerate(zip(eager.remarks, graphed.remarks, strict=False)):
            if not (
                ours.trace and theirs.trace and ours.trace.is_complete and theirs.trace.is_complete
            ):
                return []
            own = [key for key in wrong if key.rank == rank]
            gradients = {key.name for key in own if key.kind == "param_grad"}
            checksums = {digest.checksum for key in own if (digest := digests.get(key))}
            logs.append(RankLogs(ours.trace, theirs.trace, gradients, checksums - {0}))
        return logs
