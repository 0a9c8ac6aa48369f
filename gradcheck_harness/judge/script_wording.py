"""The sentences that only a user's program needs. Imports no torch."""

from ..failure import Failure, Mistake
from .results import CaseResult

_MISTAKES: dict[Mistake, str] = {
    "rebound input": "the graph still reads the tensor that `{subject}` was at capture, and that "
    "name was given another{at}. Fill the tensor in place: `{subject}.copy_(...)`",
    "sample without gradient": "the sample for {subject} given{at} needs no gradient and the real "
    "input does, so the graph passes none back. Call `.requires_grad_()` on the sample",
    "dropped gradient": "the graph writes gradients to the memory that `.grad` had at capture, "
    "and `{subject}` was set to None or replaced{at}. Between replays, leave `.grad` alone or "
    "call `zero_grad(set_to_none=False)`",
    "aliased gradient": "`{subject}` was None before a backward{at}, so it became the graph's own "
    "buffer, which the next replay overwrites. Give each parameter a `.grad` of zeros before "
    "training, and call `zero_grad(set_to_none=False)`",
    "frozen hyperparameter": "the captured optimizer step keeps the value that `{subject}` had at "
    "capture, and it was changed{at}. Make it a tensor on the device, as in "
    "`lr=torch.tensor(...)`, and change it in place",
    "rebound weights": "the graph still uses the memory that `{subject}` had at capture, and the "
    "parameter was given other memory{at}. Copy values in place: `parameter.copy_(...)` under "
    "`torch.no_grad()`",
    "autocast cache": "the graph captured{at} reads autocast's cached copy of `{subject}`, which "
    "no update reaches. Pass `cache_enabled=False` to `torch.autocast`",
    "captured without autocast": "the graph{at} was captured outside `torch.autocast` and is "
    "replayed inside it, where it has no effect. Capture under the same autocast, with "
    "`cache_enabled=False`",
}
_FRESH_START = (
    "Each run must start afresh: turn off resuming, or give each run a new folder for checkpoints."
)


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (count != 1)}"


def pass_sentence(result: CaseResult, steps: int, replaying_steps: int, reseeded: bool) -> str:
    parameters = len({tensor.name for tensor in result.tensors if tensor.kind == "param_grad"})
    ranks = f" on {result.ranks} ranks" * (result.ranks > 1)
    sentences = [
        f"Compared the gradients and updates of {counted(parameters, 'parameter')}{ranks} over "
        f"{counted(steps, 'step')}, with "
        f"{counted(sum((result.replays or {}).values()), 'graph replay')}.",
        result.reason or "All are equal, bit for bit.",
    ]
    if reseeded:
        sentences.append(
            "That is with both runs seeded anew at each step. Without that, graphs shift "
            "the random stream, which gives other numbers and is no fault."
        )
    if replaying_steps < 3:
        sentences.append(
            f"Only {counted(replaying_steps, 'step')} replayed a graph, and some mistakes need "
            "three to show."
        )
    return " ".join(sentences)


def cause_sentence(failure: Failure) -> str:
    """Return what follows the wrong numbers, if anything."""
    if failure.mistake:
        at = f" at {failure.place} (`{failure.text}`)" if failure.place else ""
        return f" Cause: {_MISTAKES[failure.mistake].format(subject=failure.subject, at=at)}."
    if failure.subject:
        return (
            " By then the runs had drawn different random numbers, even when seeded anew at each "
            "step: look for a draw on the host inside the graph, or one that only one run makes."
        )
    return ""


def unstable_sentence(failure: Failure, first: str) -> str:
    advice = (
        f"Seed what is drawn at {failure.text}."
        if failure.text
        else "torch, numpy and `random` are seeded for you. Seed every other source: your own "
        "generators, a data loader's order, and anything taken from the clock or from files."
    )
    if not failure.step:
        return (
            f"Two eager runs start from different weights, first in {first}, so the graphs are "
            f"not to blame. {advice} If the script loads what an earlier run saved, stop that."
        )
    size = "" if failure.amount is None else f" by {failure.amount:.2g}"
    if failure.amount is not None and failure.amount < 0.01 and not failure.text:
        advice = (
            "That may be a kernel that is not deterministic: avoid it, or accept the noise with "
            f"--tolerance {10 * failure.amount:.0e} and few --steps. Else: {advice}"
        )
    return (
        "The script does not repeat itself, so the graphs are not to blame: two eager runs differ"
        f"{size}, first in {first} at step {failure.step}. {advice}"
    )


def no_step(failure: Failure) -> str:
    if failure.amount:
        return (
            f"The {failure.run} run took no optimizer step, and the eager run before it took "
            f"{failure.amount:.0f}. It may have resumed from that run's checkpoint. {_FRESH_START}"
        )
    return (
        "The script took no optimizer step, so nothing was compared. Steps are seen in subclasses "
        "of torch.optim.Optimizer, in every Python that keeps the PYTHONPATH it is given: a "
        "wrapper must add to that variable and not replace it, and must not pass -I, -E or -S."
    )


NO_REPLAY = (
    "The script replayed no graph before its last optimizer step, so eager was compared with "
    "eager. Turn its graphs on, and let it run past its warm-up. torch.compile makes graphs only "
    "on a GPU, and prints why if it skips them."
)


def other_start(failure: Failure, tensor: str) -> str:
    if failure.step:
        return (
            f"The runs start from different weights: the {failure.run} run begins where the eager "
            f"run stood after step {failure.step}, so it resumed from that run's checkpoint. The "
            f"graphs are not to blame. {_FRESH_START}"
        )
    return (
        f"The runs start from different weights, first in {tensor}, so the graphs are not to "
        "blame. Two eager runs start alike: build, seed and load the model in the same way with "
        "graphs, and undo what their warm-up does to it."
    )


def other_steps(failure: Failure, who: str) -> str:
    return (
        f"{who} took {counted(failure.amount or 0, 'optimizer step')} eagerly and {failure.step} "
        "with graphs, and those that both took are equal. Give both the same length, as with "
        "--steps. A capture runs nothing, so its batch needs a replay too."
    )


def other_training(failure: Failure, first: str) -> str:
    advice = (
        f"Their optimizers differ in {failure.subject}."
        if failure.subject
        else "Give both the same data and settings. Take warm-up steps in both, or undo them by "
        "restoring the weights and the optimizer."
    )
    return (
        f"The two runs are not the same training: {first} differs at step {failure.step}, before "
        f"any graph was captured. {advice}"
    )
