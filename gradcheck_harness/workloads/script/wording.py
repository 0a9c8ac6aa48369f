"""The sentences that only a user's program needs. Imports no torch."""

from collections.abc import Collection, Mapping, Sequence

from ...core.failure import Failure, Mistake
from ...core.results import LOGGED, CaseResult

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
    "advanced buffer": "the warm-up of `make_graphed_callables`{at} ran {subject} on the sample "
    "input, and its buffers kept the effect. Take `saved = copy.deepcopy(model.state_dict())` "
    "before that call, and call `model.load_state_dict(saved)` after it",
    "freed tensor": "the captured code{at} uses {subject}. Keep every tensor that a graph "
    "uses, and change it only in place, as with `copy_`",
    "repeated draw": "the generator is set back after each replay of the graph captured{at}, so "
    "the replays repeat their random numbers. Let it advance: remove the `fork_rng` or "
    "`set_rng_state` around the replay",
}
_NOUNS = {
    "buffer": ("buffer", "attribute"),
    "other weight": ("parameter", "copy"),
    "other tensor": ("loose",),
}
_FRESH_START = (
    "Each run must start afresh. Leave out --in-place, so that no run sees another's files. If the "
    "checkpoint is kept on a server, turn off resuming."
)


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (count != 1)}"


def some_of(names: Sequence[str], most: int = 3) -> str:
    """Return the first few names, and how many more there are."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def pass_sentence(
    result: CaseResult, steps: int, others: Mapping[str, Collection[str]], reseeded: bool
) -> str:
    """Say what was compared. `others` has the names of the state and logged values, by role."""
    parameters = len({tensor.name for tensor in result.tensors if tensor.kind == "param_grad"})
    ranks = f" on {result.ranks} ranks" if result.ranks > 1 else ""
    sentences = [
        f"Compared the gradients and updates of {counted(parameters, 'parameter')}{ranks} over "
        f"{counted(steps, 'step')}, with "
        f"{counted(sum((result.replays or {}).values()), 'graph replay')}."
    ]
    if also := _others_in_words(others):
        sentences.append(f"Also compared: {also}.")
    sentences.append(result.reason or "All are equal, bit for bit.")
    if reseeded:
        sentences.append(
            "Both runs were seeded anew at each step, because capturing a graph shifts the "
            "random stream. The shift gives other numbers, and is no fault."
        )
    return " ".join(sentences)


def _others_in_words(names: Mapping[str, Collection[str]]) -> str:
    parts = ["the optimizer's state"] if names.get("optimizer") else []
    for noun, roles in _NOUNS.items():
        if found := list(dict.fromkeys(name for role in roles for name in names.get(role, ()))):
            parts.append(f"{counted(len(found), noun)} ({some_of(found, 2)})")
    if lines := [name.removeprefix(LOGGED) for name in names.get("logged", ())]:
        parts.append(f"the tensors read at {some_of(lines)}")
    return "; ".join(parts)


def few_replays(steps: int) -> str:
    return f"Only {counted(steps, 'step')} replayed a graph, and some mistakes need three to show."


def unrelated_graphs(site: str) -> str:
    return (
        f"Nothing that was compared depends on the graphs captured at {site}: the numbers are the "
        "same when their replays do nothing."
    )


def untested_graphs(sites: Sequence[str]) -> str:
    return f"It was not tested whether anything compared depends on the graphs of {some_of(sites)}."


def freed_memory(failure: Failure) -> str:
    at = f" at {failure.place}" if failure.place else ""
    what = failure.subject or "a tensor that was made before its capture and has since been freed"
    return (
        f"The captured code{at} uses {what}. "
        "What was compared is equal, but on a GPU it depends on what "
        "gets that memory next. Keep every tensor that a graph uses, and change it only in place."
    )


def cause_sentence(failure: Failure) -> str:
    """Return what follows the wrong numbers, if anything."""
    if failure.mistake:
        at = f" at {failure.place}" if failure.place else ""
        at += f" (`{failure.text}`)" if at and failure.text else ""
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
        "The script took no optimizer step, so nothing was compared. A step is a call of a "
        "torch.optim optimizer, or a change of the weights after a backward pass. Steps are seen "
        "in every Python that keeps the PYTHONPATH it is given: a wrapper must add to that "
        "variable and not replace it, and must not pass -I, -E or -S."
    )


NO_PROGRAM = (
    "Python is to read the script from standard input, which a command that runs several times "
    "does not get. Save the script to a file, and name that file."
)


def no_replay(failure: Failure) -> str:
    """`subject` is a site whose graphs affect nothing. `text` has lines that ask for a GPU."""
    if failure.subject:
        return f"Nothing was proved. {unrelated_graphs(failure.subject)} Graph the training too."
    advice = (
        "Turn its graphs on, and let it run past its warm-up. torch.compile makes graphs only on "
        "a GPU, and prints why if it skips them."
    )
    if failure.text:
        advice = (
            f"It calls `torch.cuda.is_available()` at {failure.text}, which is False on the CPU "
            "engine. If that turns its graphs off, run the check on a GPU, or let the graphs "
            f"depend on something else. Otherwise: {advice}"
        )
    return (
        "The script replayed no graph before its last optimizer step, so eager was compared with "
        f"eager. {advice}"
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
