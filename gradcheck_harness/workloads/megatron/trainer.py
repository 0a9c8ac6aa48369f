"""Running a Megatron job under the recorder."""

import hashlib
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ...core.errors import UsageError
from ...core.failure import Failure, WrongNumbers
from ...judge import alignment
from ...judge.compare import Difference
from ...judge.trainer import Assignment, PlannedRun
from ...process.command.methods import best_method
from ...process.command.runs import Running, Runs
from ...process.command.trainer import CommandTrainer
from ...record.live.messages import Order
from ...record.recording import Recording
from .case import MegatronCase
from .running.launcher import become_launcher


class MegatronTrainer(CommandTrainer[MegatronCase]):
    """Runs a Megatron job by starting its ranks directly, as torchrun would."""

    def begin(self, case: MegatronCase, assignment: Assignment) -> None:
        """Prepare for a case.

        Files are protected only under a user's entry, as ours writes none.
        """
        super().begin(case, assignment)
        # A checkout compiles its dataset helper in this folder. All runs share that build.
        helper = Path(case.entry).resolve().parent / "megatron/core/datasets"
        built = {"megatron": str(helper)} if (helper / "Makefile").exists() else {}
        self.runs = Runs(best_method(), built) if case.entry else Runs()

    def can_overlap_runs(self) -> bool:
        """Neither run may see the other's new files, which takes an overlay."""
        return self.assignment.launch.has_room_for_both and self.runs.method in (None, "overlay")

    def running(self, planned: PlannedRun, assignment: Assignment) -> Running:
        case, run, request = planned
        order = Order(run, request, emulated=not assignment.launch.gpus, two_commands=True)
        become = partial(become_launcher, case, assignment.source, order, assignment.launch)
        return self.runs.running(become, order, assignment)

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
        if self.engine.device.type == "cuda" and not find_spec("megatron"):
            raise UsageError(
                "Megatron is not installed. Run `pip install 'gradcheck-harness[megatron]'` on "
                "Python 3.12, or give a checkout's pretrain_gpt.py as --entry."
            )
        return ""


def _is_due_to_tracker(reference: Recording, graphed: Recording, first: Difference) -> bool:
    """Return whether the runs differ before any replay, with only their RNG trackers different."""
    ours, theirs = reference.remarks[first.row.rank], graphed.remarks[first.row.rank]
    replayed = any(s <= first.row.step for rank in graphed.remarks for s in rank.replaying_steps)
    return theirs.graph_safe_tracker and not ours.graph_safe_tracker and not replayed
