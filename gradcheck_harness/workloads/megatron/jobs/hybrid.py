"""Fits a hybrid model, whose pattern has one symbol for each layer, as in `M-M*-|M-M*-/MM`.

`M` is a Mamba layer, `*` attention, `-` an MLP and `E` a mixture of experts. `|` ends a pipeline
stage, and each `/` begins the layers of one further predicted token.
"""

from collections import Counter
from itertools import accumulate, pairwise

from ....core.errors import UsageError
from ....core.limits import MAX_LAYERS
from .job import Flags, Job
from .names import HYBRID_PATTERNS, PREDICTION_LAYERS

PREDICTIONS = 2  # Multi-token prediction layers to keep: the second takes the output of the first.
_HEADS_PER_RANK = 16  # FP8 needs the input projection, which has a row for each head, to divide so.


def pattern_of(flags: Flags) -> str:
    """Return the job's whole pattern, or an empty string if its model is not hybrid."""
    return next((flags.text(flag) for flag in HYBRID_PATTERNS if flag in flags), "")


def _layers(flags: Flags) -> str:
    return pattern_of(flags).partition("/")[0].replace("|", "")


def layer_kinds(flags: Flags) -> set[str]:
    """Return the symbols of the decoder's layers, of which a GPT model has none."""
    return set(_layers(flags))


def layer_count(flags: Flags) -> int:
    """Return the number of the decoder's layers, which Megatron takes from the pattern."""
    if not 0 < (count := len(_layers(flags))) <= MAX_LAYERS:
        raise UsageError(
            f"the hybrid pattern has {count:,} layers. Give one such as M-M*-, with 1 to "
            f"{MAX_LAYERS:,} layers."
        )
    return count


def stages_of(flags: Flags) -> list[str]:
    """Return the pipeline's stages if the pattern marks them, or else an empty list."""
    stages = pattern_of(flags).partition("/")[0].split("|")
    return stages if stages[1:] else []


def fit_pattern(job: Job, counts: list[int]) -> None:
    """Shorten a hybrid job's pattern to stages with these numbers of layers.

    Layers of the most frequent kind go first, so every kind stays as long as there is room.
    """
    flags = job.flags
    for flag in filter(flags.__contains__, HYBRID_PATTERNS):
        layers, kinds = list(_layers(flags)), Counter(_layers(flags))
        while len(layers) > sum(counts):
            [(kind, _)] = kinds.most_common(1)
            others = layers[-2::-1]  # The last layer stays, since the final norm follows it.
            position = len(others) - 1 - (others.index(kind) if kind in others else 0)
            kinds[layers.pop(position)] -= 1
        layers += layers[-1:] * (sum(counts) - len(layers))
        if lost := "".join(sorted(kinds.keys() - set(layers))):
            job.unchecked[flag] = (
                f"its layers `{lost}` do not fit into the pipeline; pass --ranks 1"
            )
        stages = ("".join(layers[a:b]) for a, b in pairwise(accumulate(counts, initial=0)))
        predictions = flags.text(flag).split("/")[1:][:PREDICTIONS]
        flags.put(flag, "/".join(["|".join(stages), *predictions]))
        if predictions and PREDICTION_LAYERS in flags:
            flags.put(PREDICTION_LAYERS, len(predictions))


def fit_mixers(flags: Flags, splits: int) -> None:
    """Set the numbers of the Mamba layers' heads and groups, which `splits` ranks divide."""
    if "M" in pattern_of(flags):
        flags.put("--mamba-num-heads", _HEADS_PER_RANK * splits)
        flags.put("--mamba-num-groups", 2 * splits)


def usual_script(flags: Flags) -> str:
    """Return the name of Megatron-LM's own training script for the job's kind of model."""
    return "pretrain_hybrid.py" if pattern_of(flags) else "pretrain_gpt.py"
