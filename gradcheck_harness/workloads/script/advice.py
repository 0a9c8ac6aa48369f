"""What each common mistake is, and how to fix it. This module imports no torch."""

from typing import NamedTuple

from ...core.failure import Mistake


class Advice(NamedTuple):
    """Two templates, which may use the mistake's `subject` and `at`, its place."""

    why: str
    """It is empty if the probes' evidence says it all."""
    fix: str


ADVICE: dict[Mistake, Advice] = {
    "rebound input": Advice(
        "`{subject}` was assigned a new tensor{at}, but the graph still reads the one that it "
        "captured.",
        "Fill the tensor in place: `{subject}.copy_(...)`.",
    ),
    "sample without gradient": Advice(
        "The sample for {subject} given{at} needs no gradient and the real input does, so the "
        "graph passes none back.",
        "Call `.requires_grad_()` on the sample.",
    ),
    "dropped gradient": Advice(
        "The graph writes gradients to the memory that `.grad` had at capture, and `{subject}` was "
        "set to None or replaced{at}.",
        "Between replays, leave `.grad` alone or call `zero_grad(set_to_none=False)`.",
    ),
    "aliased gradient": Advice(
        "`{subject}` was None before a backward{at}, so it became the graph's own buffer, which "
        "the next replay overwrites.",
        "Give each parameter a `.grad` of zeros before training, and call "
        "`zero_grad(set_to_none=False)`.",
    ),
    "frozen hyperparameter": Advice(
        "The captured optimizer step keeps the value that `{subject}` had at capture, and it was "
        "changed{at}.",
        "Make it a tensor on the device, as in `lr=torch.tensor(...)`, and change it in place.",
    ),
    "rebound weights": Advice(
        "The graph still uses the memory that `{subject}` had at capture, and the parameter was "
        "moved to new memory{at}.",
        "Copy values in place: `parameter.copy_(...)` under `torch.no_grad()`.",
    ),
    "autocast cache": Advice(
        "The graph captured{at} reads autocast's cached copy of `{subject}`, which no update "
        "reaches.",
        "Pass `cache_enabled=False` to `torch.autocast`.",
    ),
    "captured without autocast": Advice(
        "The graph{at} was captured outside `torch.autocast`, which has no effect on a replay.",
        "Capture under the same autocast, with `cache_enabled=False`.",
    ),
    "advanced buffer": Advice(
        "The warm-up of `make_graphed_callables`{at} ran {subject} on the sample input, and its "
        "buffers kept the effect.",
        "Take `saved = copy.deepcopy(model.state_dict())` before that call, and call "
        "`model.load_state_dict(saved)` after it.",
    ),
    "freed tensor": Advice(
        "The captured code{at} uses {subject}.",
        "Keep every tensor that a graph uses, and change it only in place, as with `copy_`.",
    ),
    "repeated draw": Advice(
        "The generator is set back after each replay of the graph captured{at}, so the replays "
        "repeat their random numbers.",
        "Let it advance: remove the `fork_rng` or `set_rng_state` around the replay.",
    ),
    "overwritten output": Advice(
        "{subject}",
        "Call `.clone()` on the output right after its replay.",
    ),
    "host draw": Advice(
        (
            "The captured code draws a random number on the host{at}, and a replay cannot draw "
            "it again."
        ),
        "Draw it outside the graph, and put it into a tensor on the device with `fill_` or `copy_` "
        "before each replay.",
    ),
    "frozen number": Advice(
        "",
        "Keep {subject} in a tensor on the device, and change that tensor in place. If Python "
        "computes the new value, do that outside the captured code.",
    ),
    "frozen branch": Advice(
        "A replay runs no Python. It repeats the branches, loops and hooks that ran at capture.",
        "Register hooks and clear caches before the capture. If the work must vary, capture one "
        "graph for each case and choose among them, or capture again when the condition changes.",
    ),
    "captured scheduler": Advice(
        (
            "The learning-rate scheduler is stepped inside the capture{at}, so replays do not "
            "advance it."
        ),
        "Step the scheduler outside the captured code. If the optimizer's step is captured, also "
        "make the rate a tensor on the device, as in `lr=torch.tensor(...)`.",
    ),
    "overwritten gradient": Advice(
        (
            "The `.grad` of {subject} was None at the capture{at}, so each replay overwrites it "
            "instead of adding to it."
        ),
        "Before the capture, give each parameter a `.grad` of zeros. Between steps, call "
        "`zero_grad(set_to_none=False)`.",
    ),
    "frozen mode": Advice(
        "The graph captured{at} keeps the mode that {subject} had then.",
        "Capture in the mode in which you replay, and run the other mode without this graph.",
    ),
    "missing update": Advice(
        "A captured update covers only the parameters that had a gradient at capture.",
        "Capture the update again whenever another parameter gets its first gradient.",
    ),
    "no gradient": Advice(
        "",
        "Capture the backward pass too, as `torch.cuda.make_graphed_callables` does. If the "
        "parameters should stay as they are, call `requires_grad_(False)` on them.",
    ),
    "second forward": Advice(
        "The forward graph is replayed again{at} before the backward pass of its first replay. A "
        "graph has room for the activations of only one forward pass.",
        "Run each forward pass's backward before the next forward pass, or capture one graph for "
        "each pass that is in flight.",
    ),
    "captured unscale": Advice(
        "`GradScaler.unscale_` is captured{at}. The scaler notes that call in Python, which a "
        "replay does not run, so `step` unscales the gradients a second time.",
        "Call `unscale_`, and clip, after the replay instead of inside the graph.",
    ),
    "other stream": Advice(
        "A capture records only the work on its own stream.",
        "Launch that work on `torch.cuda.current_stream()`.",
    ),
    "missing wait": Advice(
        "The failure vanishes if the script waits for the GPU around each replay{at}. So the "
        "replay races with work on another stream.",
        "Before the replay, make its stream wait for the stream that fills its inputs. After it, "
        "call `torch.cuda.current_stream().wait_stream(...)` with the replay's stream.",
    ),
}
