"""The verdict on one case, of any workload."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Protocol

import torch

from ..cases.case import Case, flag_name
from ..cases.ids import case_id
from ..cases.limits import STEPS_IN_MEMORY, TIMED_STEPS
from ..cases.rules import conflict, why_gpu
from ..errors import Unsupported, UnsupportedMidway
from ..failure import Failure, Run
from ..sources.files import GraphSource
from . import compare
from .diagnosis import Evidence, diagnose
from .exceptions import Raised, as_data, root_cause
from .listing import listed_steps
from .recorder import Recorder, Remarks, Request, Step
from .recording import Recording, compared_tensors
from .results import CaseResult, severity
from .wording import failed, on_rank
from .workload import Workload

Deliver = Callable[[Step], None]
TrainRank = Callable[[int, Deliver], Remarks]


class RunRanks(Protocol):
    def __call__(self, train: TrainRank, ranks: int, deliver: Deliver, /) -> list[Remarks]:
        """Call `train` for each rank, all at once, and deliver their steps in this process."""


class Checker:
    """Checks cases one after another in this process."""

    def __init__(self, run_ranks: RunRanks, progress: Callable[[Run, int], None]) -> None:
        self.poisoned = False
        """Set once a run has raised. TE then leaves classes patched, so the process must end."""
        self._run_ranks, self._progress = run_ranks, progress
        self._last_eager: tuple[Case, Recording] | None = None
        # Before 2.7, a collection during capture could free an old graph and break the new one.
        gc.disable()

    def check(self, workload: Workload, case: Case, source: GraphSource) -> CaseResult:
        started = time.perf_counter()
        self._workload, self._source = workload, source
        settings = case.settings() | {"dtype": workload.engine.dtype_name(case)}
        result = CaseResult(case_id(case), "pass", settings=settings, ranks=workload.ranks(case))
        try:
            result = self._judge(case, result)
        except Unsupported as lack:
            self.poisoned |= isinstance(lack, UnsupportedMidway)
            result = replace(result, status="skipped", reason=str(lack))
        except Raised as raised:
            self.poisoned = True
            result = failed(replace(result, traceback=raised.trace), raised.failure)
        seconds = round(time.perf_counter() - started, 3)
        return replace(result, seconds=seconds, capability=workload.engine.capability())

    def _judge(self, case: Case, result: CaseResult) -> CaseResult:
        emulated = self._workload.engine.device.type == "cpu"
        if reason := conflict(case) or (emulated and why_gpu(case)):
            raise Unsupported(reason)
        request = Request(_kept_at_once(case))
        if self._last_eager is None or self._last_eager[0] != case.eager_twin():
            self._last_eager = None  # frees its memory before the next is made
            self._last_eager = case.eager_twin(), self._record(case, "eager", request)
        eager, graphed = self._last_eager[1], self._record(case, "graphed", request)

        steps = max(eager.steps, graphed.steps, key=len)
        by_step = (compare.differences(eager, graphed, step, case.tolerance) for step in steps)
        listed = listed_steps(steps, chain.from_iterable(rows.values() for rows in by_step))
        result = replace(
            result,
            tensors=compared_tensors(eager, graphed),
            replays={
                on_rank(part, rank, result.ranks): count
                for rank, remarks in enumerate(graphed.remarks)
                for part, count in remarks.replays.items()
            },
            listed_steps=listed if len(listed) < len(steps) else [],
        )
        result = self._look_closer(case, eager, graphed, listed, result)
        if result.status != "pass":
            return result
        if _writes_astray(graphed):
            return failed(result, self._stray_write(case, graphed))
        if unproved := _why_unproved(graphed):
            return failed(result, unproved)
        notes = [note for run in (eager, graphed) for rank in run.remarks for note in rank.notes]
        return replace(result, reason=" ".join(dict.fromkeys([result.reason, *notes])).strip())

    def _look_closer(
        self,
        case: Case,
        eager: Recording,
        graphed: Recording,
        listed: list[int],
        passed: CaseResult,
    ) -> CaseResult:
        asking = Request(_kept_at_once(case) or listed, "shares", listed)
        again = None
        if not _kept_at_once(case) and any(
            compare.differences(eager, graphed, s, 0) for s in listed
        ):
            # Only digests were kept, so both runs are repeated for the tensors of those steps.
            again = self._record(case, "second eager", asking)
            eager = eager.with_tensors_of(again)
            graphed = graphed.with_tensors_of(self._record(case, "graphed", Request(listed)))
        by_step = (compare.differences(eager, graphed, step, case.tolerance) for step in listed)
        rows = [pair for found in by_step for pair in found.items()]
        idle = {key[:3] for key in compare.suspects(eager, graphed, 1)} - {k[:3] for k, _ in rows}
        result = replace(
            passed,
            tensors=[t for t in passed.tensors if (t.name, t.kind, t.rank) not in idle],
            differences=[row for _, row in rows],
        )
        if worthless := compare.why_worthless(eager):
            return failed(result, worthless)
        if not result.wrong:
            note = f"Equal within the tolerance of {case.tolerance}, not exactly." if rows else ""
            return replace(result, reason=note)

        if _writes_astray(graphed) and all(key.role in ("initial", "attribute") for key, _ in rows):
            return failed(result, self._stray_write(case, graphed))  # these are the freed tensors

        again = again or self._record(case, "second eager", asking)
        if unstable := self._instability(case, eager, again, listed):
            return failed(result, unstable)
        _require_same_kernels(eager, graphed)
        eps = torch.finfo(self._workload.engine.dtype(case)).eps
        watch = partial(self._watch_for_overwrites, case)
        failure, explained = diagnose(rows, Evidence(eager, graphed, again, watch, eps))
        return failed(replace(result, differences=explained), failure)

    def _instability(
        self, case: Case, eager: Recording, again: Recording, listed: Sequence[int]
    ) -> Failure | None:
        first = next(compare.wrong_rows(eager, again, case.tolerance), None)
        if first is None:
            return None
        if not _kept_at_once(case):  # the first run left no tensors to measure the drift by
            steps = [*listed, first.step]
            eager, again = (self._record(case, "second eager", Request(steps)) for _ in range(2))
        drift = compare.wrong_rows(eager, again, case.tolerance)
        largest = max((severity(row) for row in drift if again.whole(row.step)), default=None)
        return Failure(
            "unstable",
            step=first.step,
            rank=first.rank,
            tensor=first.tensor,
            amount=None if largest == float("inf") else largest,
        )

    def _watch_for_overwrites(self, case: Case, step: int) -> Recording:
        try:
            request = Request((), "overwrites", [step])
            return self._record(replace(case, steps=step), "graphed", request)
        except (Raised, Unsupported):  # the failure stands, with less to say about it
            self.poisoned = True
            return Recording(self._workload.ranks(case))

    def _stray_write(self, case: Case, graphed: Recording) -> Failure:
        traced = self._record(case, "graphed", Request(question="frees"))
        rank, write = next(
            (rank, remarks.stray_write)
            for recording in (traced, graphed)
            for rank, remarks in enumerate(recording.remarks)
            if remarks.stray_write
        )
        return Failure("freed memory", rank=rank, place=write.place, amount=write.size)

    def _record(self, case: Case, run: Run, request: Request) -> Recording:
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
                raise as_data(error, run, source, rank) from None

        def receive(step: Step) -> None:
            recording.receive(step)
            if step.rank == 0 and step.number % TIMED_STEPS == 0:
                self._progress(run, step.number)

        self._progress(run, 0)
        try:
            recording.remarks = self._run_ranks(train, ranks, receive)
        except Raised as raised:  # a rank that crashed could not say in which run
            raise Raised(replace(raised.failure, run=run), raised.trace) from None
        return recording


def _kept_at_once(case: Case) -> range:
    """Return the steps whose tensors the first runs keep: all or none.

    A short case is spared a second pair of runs, and digests cannot apply a tolerance.
    """
    keeps = case.steps <= STEPS_IN_MEMORY or case.tolerance
    return range(1, case.steps + 1) if keeps else range(0)


def _writes_astray(graphed: Recording) -> bool:
    return any(remarks.stray_write for remarks in graphed.remarks)


def _why_unproved(graphed: Recording) -> Failure | None:
    """Two eager runs that agree are no verdict."""
    if not any(remarks.replays.total() for remarks in graphed.remarks):
        return Failure("no replay")
    for rank, remarks in enumerate(graphed.remarks):
        for part, calls in remarks.unreplayed.items():
            return Failure("no replay", rank=rank, tensor=part, amount=calls)
    return None


def _require_same_kernels(eager: Recording, graphed: Recording) -> None:
    for ours, theirs in zip(eager.remarks, graphed.remarks, strict=True):
        for axis, chosen in ours.kernels.items():
            if theirs.kernels.get(axis, chosen) != chosen:
                raise Unsupported(
                    f"TE chose {chosen} {axis} eagerly and {theirs.kernels[axis]} during "
                    f"capture, which round differently; set {flag_name(axis)}"
                )
