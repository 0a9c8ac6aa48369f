"""Shortens what changes in the course of a job, so that it also changes within the checked steps.

A graph can freeze a learning rate, a weight decay or a loss scale at its value during the capture.
With constant values, such a job would pass.
"""

from .job import Flags, Job
from .names import DECAY_STYLE, GLOBAL_BATCH, LR_WARM_UP, MICRO_BATCH
from .sizes import WARM_UP_STEPS

_WARM_UPS = (LR_WARM_UP, "--lr-warmup-samples", "--lr-warmup-fraction")
_LONG_WARM_UP = 1000  # `prepare_to_run` cuts this down to the steps that are checked.
_DECOUPLED_RATES = {"--decoupled-lr": "2e-3", "--decoupled-min-lr": "2e-4"}
_SCALE_WINDOW = "--loss-scale-window"
_EVAL_MICRO_BATCH, _EVAL_GLOBAL_BATCH = "--eval-micro-batch-size", "--eval-global-batch-size"


def shorten_schedules(job: Job) -> None:
    """Give the job short schedules of the same kinds as its own."""
    flags = job.flags
    flags.put(DECAY_STYLE, flags.text(DECAY_STYLE) or "linear")
    warm_ups = [flag for flag in _WARM_UPS if flags.text(flag).strip("0.")]
    if not warm_ups:
        flags.remove(LR_WARM_UP)
    elif LR_WARM_UP not in warm_ups or not flags.text(LR_WARM_UP).isdecimal():
        flags.put(LR_WARM_UP, _LONG_WARM_UP)
    for flag in _DECOUPLED_RATES.keys() & flags:
        flags.put(flag, _DECOUPLED_RATES[flag])
    if "--fp16" in flags and "--loss-scale" not in flags:
        flags.put(_SCALE_WINDOW, WARM_UP_STEPS + 1)  # The scale then doubles after the capture.
    if flags.text("--eval-iters").startswith("-"):  # Megatron then does not evaluate.
        flags.put("--eval-iters", 0)
    if flags.text("--rerun-mode").startswith("report"):
        job.unchecked["--rerun-mode"] = "the check runs each step only once"


def fit_evaluation(flags: Flags, original: Flags) -> None:
    """Keep an evaluation's batches of another size or number than in training, if they were.

    A graph has the shapes and the number of microbatches that it was captured with.
    """
    micro, whole = original.number(MICRO_BATCH), original.number(GLOBAL_BATCH)
    eval_micro = original.number(_EVAL_MICRO_BATCH, micro)
    eval_whole = original.number(_EVAL_GLOBAL_BATCH, whole)
    flags.remove(_EVAL_MICRO_BATCH, _EVAL_GLOBAL_BATCH)
    if (eval_micro, eval_whole) == (micro, whole):
        return
    size = flags.number(MICRO_BATCH)
    count = flags.number(GLOBAL_BATCH) // size
    size = size if eval_micro == micro else 2 * size if eval_micro > micro else 1
    count *= 1 if eval_whole * micro == whole * eval_micro else 2
    flags.put(_EVAL_MICRO_BATCH, size)
    flags.put(_EVAL_GLOBAL_BATCH, size * count)
