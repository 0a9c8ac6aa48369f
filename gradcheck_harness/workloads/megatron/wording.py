"""The messages that explain the failures of a Megatron job."""

from dataclasses import replace

from ...core import failure as kinds
from ...core.explanation import Explanation
from ...core.results import CaseResult
from ...core.wording import on_rank
from ...process.command.wording import CommandWording


class MegatronWording(CommandWording):
    """Gives advice in terms of Megatron's flags, since a user cannot edit the job's loop."""

    def explanation(self, failure: kinds.Failure, result: CaseResult) -> Explanation:
        """Explain a failure, and say whether the graphs, a flag or the machine is to blame."""
        found = super().explanation(failure, result)
        if failure.setting:
            cause = (
                f"Cause: {failure.setting}, which should make no difference to the training. The "
                "graphs are not to blame, because the job goes wrong without them too."
            )
            return replace(found, why=(*found.why, cause))
        if failure.cleared_settings:
            cleared = (
                "The graphs are to blame: without them, the job gives the same numbers with "
                f"{failure.cleared_settings} as the plain job does."
            )
            return replace(found, why=(*found.why, cleared))
        did_not_end = isinstance(failure, kinds.Exceptional | kinds.Crash | kinds.TimeOut)
        if not did_not_end or failure.concerns_graphs:
            return found
        fix = machines_fault(failure)
        blame = f". {fix}" if fix else ", so the fault is Megatron's or the flags'."
        return replace(found, what=f"{found.what.rstrip('. ')}. That is without any graph{blame}")

    def wrong_numbers(self, failure: kinds.WrongNumbers, result: CaseResult) -> Explanation:
        if not failure.other_tracker:
            return super().wrong_numbers(failure, result)
        found = super().wrong_numbers(replace(failure, other_draws=False), result)
        tracker = (
            "No graph had run yet. Graphs turn on an RNG tracker that recomputation does not "
            "rewind, so it draws other random numbers than the forward did."
        )
        return replace(found, why=(*found.why, tracker))

    def host_read(self, failure: kinds.HostRead, result: CaseResult) -> Explanation:
        fix = "Remove the flag that asks for this value, or the one that captures this part."
        return replace(super().host_read(failure, result), fix=fix)

    def no_replay(self, failure: kinds.NoReplay, result: CaseResult) -> str:
        return (
            "Megatron replayed no graph in any training step, so eager was compared with eager. "
            "Check that --cuda-graph-modules names parts which these layers have."
        )

    def no_step(self, failure: kinds.NoStep, result: CaseResult) -> str:
        """Say which function the entry must call."""
        return (
            "The entry ended without calling train_step of megatron.training.training, so nothing "
            "was compared. For a loop of its own, use `gradcheck run`."
        )

    def unstable(self, failure: kinds.Unstable, result: CaseResult) -> str:
        size = "" if failure.first_drift is None else f" by {failure.first_drift:.2g}"
        return (
            "The job does not repeat itself, so the graphs are not to blame: two eager runs "
            f"differ{size}, first in {on_rank(failure.tensor, failure.rank, result.ranks)} "
            f"{_when(failure.step)}. Try Megatron's --deterministic-mode."
        )

    def other_training(
        self, failure: kinds.OtherTraining | kinds.OtherStart, result: CaseResult
    ) -> str:
        """Say that the graph flags alone change the numbers."""
        return (
            "The graph flags change the numbers before any graph is captured: "
            f"{on_rank(failure.tensor, failure.rank, result.ranks)} differs "
            f"{_when(getattr(failure, 'step', 0))}. So the graphs cannot be compared with the "
            "eager run."
        )

    other_start = other_training


def machines_fault(failure: kinds.Failure) -> str:
    """Return what to do if a run raised for lack of memory or of a package, or else no text."""
    if not isinstance(failure, kinds.Exceptional):
        return ""
    if "out of memory" in failure.message:
        return "Free the GPU, or use fewer --ranks or --jobs."
    is_import = failure.exception in ("ModuleNotFoundError", "ImportError")
    return "Install the package that is missing." if is_import else ""


def _when(step: int) -> str:
    return f"at step {step}" if step else "at the start"
