"""The sentences for a Megatron job, where a script's would mislead. Imports no torch."""

from ...core.failure import Failure

TRACKER = "RNG tracker"
TRACKER_REDRAWS = (
    " No graph had run yet. Graphs turn on an RNG tracker that recomputation does not rewind, so "
    "it draws other random numbers than the forward did."
)


def without_graphs(failure: Failure) -> str:
    """Say whose fault it is that the eager run did not end."""
    if "out of memory" in failure.text:
        return "That is without any graph. Free the GPU, or use fewer --ranks or --jobs."
    return "That is without any graph, so the fault is Megatron's or the flags'."


def sentence(failure: Failure, tensor: str) -> str | None:
    when = f"at step {failure.step}" if failure.step else "at the start"
    match failure.kind:
        case "no replay":
            return (
                "Megatron replayed no graph in any training step, so eager was compared with "
                "eager. Check that --cuda-graph-modules names parts which these layers have."
            )
        case "no step":
            return (
                "The entry ended without calling train_step of megatron.training.training, so "
                "nothing was compared. For a loop of its own, use `gradcheck run`."
            )
        case "unstable":
            size = "" if failure.amount is None else f" by {failure.amount:.2g}"
            return (
                f"The job does not repeat itself, so the graphs are not to blame: two eager runs "
                f"differ{size}, first in {tensor} {when}. Try Megatron's --deterministic-mode."
            )
        case "other start" | "other training":
            return (
                f"The graph flags change the numbers before any graph is captured: {tensor} "
                f"differs {when}. So the graphs cannot be compared with the eager run."
            )
    return None
