"""Running a Megatron job under the recorder."""

import hashlib
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...core.errors import Unsupported, UsageError
from ...core.failure import Failure, WrongNumbers
from ...core.launch import Launch
from ...core.limits import DEFAULT_TIMEOUT
from ...core.results import CaseResult
from ...judge import alignment
from ...judge.compare import Difference
from ...judge.trainer import Assignment, PlannedRun
from ...process.command.methods import best_method
from ...process.command.runs import Running, Runs
from ...process.command.trainer import CommandTrainer
from ...record.live.messages import Order
from ...record.recording import Recording
from .case import MegatronCase
from .jobs.options import Table
from .jobs.plain import describe_reference
from .releases import is_installed
from .running.entry import home_of, load_table
from .running.launcher import become_launcher
from .trees import HELPER_FOLDER

_PATIENCE_IN_RUNS = 3  # One step may take as long as this many whole runs, start-up included.
_LEAST_PATIENCE = 30  # seconds
_SLOWDOWN_BY_PROBES = 4


class MegatronTrainer(CommandTrainer[MegatronCase]):
    """Runs a Megatron job by starting its ranks directly, as torchrun would."""

    def begin(self, case: MegatronCase, assignment: Assignment) -> None:
        super().begin(case, assignment)
        self.runs, self._pace = _runs_of(case, assignment.launch), 0.0
        self._reference_sentence = describe_reference(case.job.flags)

    def can_overlap_runs(self) -> bool:
        """Neither run may see the other's new files, which takes an overlay."""
        return self.assignment.launch.has_room_for_both and self.runs.method in (None, "overlay")

    def running(self, planned: PlannedRun, assignment: Assignment) -> Running:
        if assignment.launch.lacks_gpu:  # With `--device cpu`, an entry may run without one.
            raise Unsupported("Megatron needs a GPU")
        case, run, request = planned
        order = Order(run, request, emulated=not assignment.launch.gpus, two_commands=True)
        become = partial(become_launcher, case, assignment.source, order, assignment.launch)
        began, is_probed = time.monotonic(), request.probing is not None

        def limit(steps: int) -> float:
            return patience(self._pace, steps, assignment.launch.timeout, is_probed)

        recording = yield from self.runs.running(become, order, assignment, patience=limit)
        self._pace = self._pace or time.monotonic() - began
        assignment.lines_run.update(*(rank.lines_run for rank in recording.remarks))
        return recording

    def describe_pass(
        self, result: CaseResult, reference: Recording, graphed: Recording, reseeded: bool
    ) -> CaseResult:
        result = super().describe_pass(result, reference, graphed, reseeded)
        return replace(result, reason=f"{result.reason} {self._reference_sentence}".strip())

    def inspect(self, case: MegatronCase, launch: Launch) -> Table:
        """Return the flags that the case's Megatron offers."""
        return load_table(case, _runs_of(case, launch), launch)

    def why_other_training(
        self, reference: Recording, graphed: Recording, first: Difference
    ) -> Failure | None:
        if _is_due_to_tracker(reference, graphed, first):
            return alignment.other_start(reference, graphed)
        return super().why_other_training(reference, graphed, first)

    def explain(
        self, failure: WrongNumbers, reference: Recording, graphed: Recording, first: Difference
    ) -> WrongNumbers:
        return replace(failure, other_tracker=_is_due_to_tracker(reference, graphed, first))

    def fingerprint(self, case: MegatronCase) -> str:
        if case.entry:
            try:
                return hashlib.sha256(Path(case.entry).read_bytes()).hexdigest()
            except OSError as error:
                raise UsageError(
                    f"cannot read the entry {case.entry}: {error.strerror}. Check the path."
                ) from None
        if self.engine.device.type == "cuda" and not is_installed():
            raise UsageError(
                "Megatron is not installed. Run `pip install 'gradcheck-harness[megatron]'` on "
                "Python 3.12, or give a checkout's pretrain_gpt.py as --entry."
            )
        return ""


def patience(pace: float, steps: int, timeout: float, is_probed: bool) -> float:
    """Return how many seconds a run's next step may take, after it has taken `steps`.

    `pace` is the time of the case's first whole run, or 0 until that has ended. A run's first step
    may have kernels to build, so it gets the full time-out, as all do if the user has chosen one.
    """
    if not (steps and pace) or timeout != DEFAULT_TIMEOUT:
        return timeout
    limit = max(_LEAST_PATIENCE, round(_PATIENCE_IN_RUNS * pace))
    return min(timeout, limit * (_SLOWDOWN_BY_PROBES if is_probed else 1))


def _runs_of(case: MegatronCase, launch: Launch) -> Runs:
    """Return the state that a case's runs share. Only a user's entry needs its files protected."""
    if not (home := home_of(case, launch)):
        return Runs()
    helper = (home / HELPER_FOLDER).resolve()  # All runs share the build in this folder.
    return Runs(best_method(), {"megatron": str(helper)} if (helper / "Makefile").exists() else {})


def _is_due_to_tracker(reference: Recording, graphed: Recording, first: Difference) -> bool:
    """Return whether the runs differ before any replay, with only their RNG trackers different."""
    ours, theirs = reference.remarks[first.row.rank], graphed.remarks[first.row.rank]
    replayed = any(s <= first.row.step for rank in graphed.remarks for s in rank.replaying_steps)
    return theirs.graph_safe_tracker and not ours.graph_safe_tracker and not replayed
