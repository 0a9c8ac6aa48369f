"""The trial of a loop that runs in the worker, and repeats itself at little cost."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import torch

from ..core.case import Case, flag_name
from ..core.errors import Unsupported
from ..core.failure import Failure, Run
from ..core.limits import STEPS_IN_MEMORY, TIMED_STEPS
from ..core.results import CaseResult
from ..record.exceptions import Raised, as_data, root_cause
from ..record.recorder import Recorder, Remarks, Request, Step
from ..record.recording import Recording
from ..sources.files import GraphSource
from . import compare
from .diagnosis import Evidence, diagnose
from .trainer import Loop
from .trial import Progress, Trial, unstable, why_unproved, with_notes, writes_astray
from .wording import failed

Deliver = Callable[[Step], None]
TrainRank = Callable[[int, Deliver], Remarks]
EagerRuns = dict[Case, Recording]
"""The latest, which the next case may share."""


class RunRanks(Protocol):
    def __call__(self, train: TrainRank, ranks: int, deliver: Deliver, /) -> list[Remarks]:
        """Call `train` for each rank, all at once, and deliver their steps in this process."""


class LoopTrial(Trial):
    def __init__(
        self,
        workload: Loop,
        case: Case,
        source: GraphSource,
        run_ranks: RunRanks,
        progress: Progress,
        last_eager: EagerRuns,
    ) -> None:
        super().__init__(case, progress)
        self._workload, self._source = workload, source
        self._run_ranks, self._last_eager = run_ranks, last_eager
        # A short case is spared a second pair of runs, and digests cannot apply a tolerance.
        keeps_all = case.steps <= STEPS_IN_MEMORY or case.tolerance
        self._kept_at_once = range(1, case.steps + 1) if keeps_all else range(0)

    def judge(self, passed: CaseResult) -> CaseResult:
        case, request = self.case, Request(self._kept_at_once)
        if (twin := case.eager_twin()) not in self._last_eager:
            self._last_eager.clear()  # frees its memory before the next is made
            self._last_eager[twin] = self._record("eager", request)
        eager, graphed = self._last_eager[twin], self._record("graphed", request)

        result = self._look_closer(eager, graphed, passed)
        if result.status != "pass":
            return result
        if writes_astray(graphed):
            return failed(result, self._stray_write(graphed))
        if unproved := why_unproved(graphed):
            return failed(result, unproved)
        return with_notes(result, eager, graphed)

    def _look_closer(self, eager: Recording, graphed: Recording, passed: CaseResult) -> CaseResult:
        listed = self.steps_to_list(eager, graphed)
        asking = Request(self._kept_at_once or listed, "shares", listed)
        again = None
        if not self._kept_at_once and self.rows(eager, graphed, listed):
            # Only digests were kept, so both runs are repeated for the tensors of those steps.
            again = self._record("second eager", asking)
            eager = eager.with_tensors_of(again)
            graphed = graphed.with_tensors_of(self._record("graphed", Request(listed)))
        rows = self.rows(eager, graphed, listed)
        result = self.compared(passed, eager, graphed, listed, rows)
        if worthless := compare.why_worthless(eager):
            return failed(result, worthless)
        if not result.wrong:
            return result

        if writes_astray(graphed) and all(key.role in ("initial", "attribute") for key, _ in rows):
            return failed(result, self._stray_write(graphed))  # these are the freed tensors

        again = again or self._record("second eager", asking)
        if instability := self._instability(eager, again, listed):
            return failed(result, instability)
        _require_same_kernels(eager, graphed)
        eps = torch.finfo(self._workload.engine.dtype(self.case)).eps
        evidence = Evidence(eager, graphed, again, self._watch_for_overwrites, eps)
        failure, explained = diagnose(rows, evidence)
        return failed(replace(result, differences=explained), failure)

    def _instability(
        self, eager: Recording, again: Recording, listed: Sequence[int]
    ) -> Failure | None:
        first = next(compare.wrong_rows(eager, again, self.case.tolerance), None)
        if first is None:
            return None
        if not self._kept_at_once:  # the first run left no tensors to measure the drift by
            steps = [*listed, first.step]
            eager, again = (self._record("second eager", Request(steps)) for _ in range(2))
        drift = compare.wrong_rows(eager, again, self.case.tolerance)
        return unstable(first, [row for row in drift if again.whole(row.step)])

    def _watch_for_overwrites(self, step: int) -> Recording:
        try:
            return self._record("graphed", Request((), "overwrites", [step]), steps=step)
        except (Raised, Unsupported):  # the failure stands, with less to say about it
            self.poisoned = True
            return Recording(self._workload.ranks(self.case))

    def _stray_write(self, graphed: Recording) -> Failure:
        traced = self._record("graphed", Request(question="frees"))
        rank, write = next(
            (rank, remarks.stray_write)
            for recording in (traced, graphed)
            for rank, remarks in enumerate(recording.remarks)
            if remarks.stray_write
        )
        return Failure("freed memory", rank=rank, place=write.place, amount=write.size)

    def _record(self, run: Run, request: Request, steps: int = 0) -> Recording:
        case = replace(self.case, steps=steps) if steps else self.case
        workload, source = self._workload, self._source
        ranks, graphs = workload.ranks(case), run == "graphed"
        recording = Recording(ranks)

        def train(rank: int, deliver: Deliver) -> Remarks:
            recorder = Recorder(rank, request, deliver)
            try:
                workload.train(case if graphs else case.eager_twin(), source, graphs, recorder)
                return recorder.finish()
            except (Exception, SystemExit) as error:
                if isinstance(cause := root_cause(error), Unsupported):
                    raise cause from None
                raise as_data(error, run, source.origin, rank) from None

        def receive(step: Step) -> None:
            recording.receive(step)
            if step.rank == 0 and step.number % TIMED_STEPS == 0:
                self.progress(run, step.number)

        self.progress(run, 0)
        try:
            recording.remarks = self._run_ranks(train, ranks, receive)
        except Raised as raised:  # a rank that crashed could not say in which run
            raise Raised(replace(raised.failure, run=run), raised.trace) from None
        return recording


def _require_same_kernels(eager: Recording, graphed: Recording) -> None:
    for ours, theirs in zip(eager.remarks, graphed.remarks, strict=True):
        for axis, chosen in ours.kernels.items():
            if theirs.kernels.get(axis, chosen) != chosen:
                raise Unsupported(
                    f"TE chose {chosen} {axis} eagerly and {theirs.kernels[axis]} during "
                    f"capture, which round differently; set {flag_name(axis)}"
                )
