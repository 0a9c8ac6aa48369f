"""Reduces a job's number of layers, and keeps the shape of its pipeline.

The shape is whether there are virtual stages (also called chunks), and which stages have more
layers than others. The flags that give a value for each layer, such as `--moe-layer-freq`, are
adapted to the new depth. Below, `ranks` is the pipeline's size and `original` holds the flags from
before fitting.
"""

import ast
import re
from itertools import groupby
from typing import TypeVar

from ....core.errors import UsageError
from ....core.limits import MAX_LAYERS
from . import hybrid
from .job import Flags, Job
from .names import (
    ACCOUNTS,
    CHUNKS,
    FIRST,
    GROUP,
    LAST,
    LAYERS,
    LAYOUT,
    PER_CHUNK,
    PIPELINE,
    PREDICTION_LAYERS,
)

_WITHOUT_PIPELINE = 4  # Layers to keep: a first, a last and two between them.
_PLAIN_SENDS = "--no-overlap-p2p-communication"
_NEEDS_MIDDLE = "it needs a pipeline of three stages or more; raise --ranks"
T = TypeVar("T")
_MOE = "--moe-layer-freq"
_PERIODIC = (
    _MOE,
    "--no-rope-freq",
    "--linear-attention-freq",
    "--window-attn-skip-freq",
)
"""Flags that take either a period or a list with one number for each layer."""


def _layout_stages(flags: Flags) -> list[str]:
    """Return one string for each stage of the pipeline layout, with repetitions expanded.

    E is the embedding, t a transformer layer, m a multi-token prediction layer and L the loss. The
    first chunk of every rank comes first, then the second chunk of every rank, and so on.
    """
    text = re.sub(r"[\\,\s]", "", flags.text(LAYOUT))
    for repeat in (r"\(([^)]+)\)\*(\d{1,4})", r"(.)\*(\d{1,4})"):
        if len(text) <= MAX_LAYERS:
            text = re.sub(repeat, lambda found: found[1] * int(found[2]), text)
    if not re.fullmatch(r"E[t|]*[m|]*L", text) or len(text) > MAX_LAYERS:
        raise UsageError(
            f"{LAYOUT} is {flags.text(LAYOUT)!r}. Give a layout such as Et|(tt|)*6mL, with at "
            f"most {MAX_LAYERS:,} layers."
        )
    return text.split("|")


def chunks_of(flags: Flags) -> int:
    """Return the number of virtual stages on each pipeline rank."""
    ranks = max(1, flags.number(PIPELINE))
    if LAYOUT in flags:
        return _share(len(_layout_stages(flags)), ranks, f"the stages of {LAYOUT}", PIPELINE)
    if stages := hybrid.stages_of(flags):
        return _share(len(stages), ranks, "the stages of the hybrid pattern", PIPELINE)
    if PER_CHUNK in flags:
        return _share(
            _slots(flags), ranks * flags.number(PER_CHUNK), LAYERS, f"{PIPELINE} × {PER_CHUNK}"
        )
    return max(1, flags.number(CHUNKS))


def wants_middle_stage(flags: Flags) -> bool:
    """Return whether the job has a feature that needs three or more pipeline stages.

    These are multi-token prediction before the last stage, and virtual stages whose communication
    is not overlapped.
    """
    has_own_stage = LAYOUT in flags and any("m" in stage for stage in _layout_stages(flags)[:-1])
    return has_own_stage or (_PLAIN_SENDS in flags and chunks_of(flags) > 1)


def fit_depth(job: Job, original: Flags) -> None:
    """Reduce the layers and virtual stages of a job whose pipeline size is already fitted."""
    flags = job.flags
    ranks, chunks = max(1, flags.number(PIPELINE)), min(chunks_of(original), 2)
    if LAYOUT not in flags and flags.number(PREDICTION_LAYERS) > hybrid.PREDICTIONS:
        flags.put(PREDICTION_LAYERS, hybrid.PREDICTIONS)
    if ranks == 1:
        flags.remove(LAYOUT, CHUNKS, PER_CHUNK, FIRST, LAST, GROUP, *ACCOUNTS)
        most = max(_WITHOUT_PIPELINE, len(hybrid.layer_kinds(flags)) + 2)
        flags.put(LAYERS, min(original.number(LAYERS), most))
        hybrid.fit_pattern(job, [flags.number(LAYERS)])
        return
    counts: list[int] = []
    if LAYOUT in flags:
        _fit_layout(job, ranks, chunks)
    elif stages := hybrid.stages_of(flags):
        kept = _kept_stages(stages, ranks * chunks)
        counts = _reduced_counts(list(map(len, kept)), max(map(len, stages)))
        flags.put(LAYERS, sum(counts))
    elif FIRST in flags or LAST in flags:
        _fit_ends(flags, original, ranks, chunks)
    else:
        _fit_even(flags, original, ranks, chunks)
    hybrid.fit_pattern(job, counts or [flags.number(LAYERS)])
    if CHUNKS in flags:
        flags.put(CHUNKS, chunks)
    if GROUP in flags:
        flags.put(GROUP, ranks * (2 if original.number(GROUP) > original.number(PIPELINE) else 1))
    if _PLAIN_SENDS in flags and chunks > 1 and ranks < 3:
        flags.remove(_PLAIN_SENDS)
        job.unchecked[_PLAIN_SENDS] = _NEEDS_MIDDLE


def _fit_even(flags: Flags, original: Flags, ranks: int, chunks: int) -> None:
    """Fit a pipeline whose stages all have the same size."""
    stage_count = original.number(PIPELINE) * chunks_of(original)
    each = _share(_slots(original), stage_count, LAYERS, "the pipeline's stages")
    taken = _slots(original) - original.number(LAYERS)  # by the embedding and the loss
    if ranks * chunks <= taken:  # Every stage gives up a slot to one of the two.
        each = 3 if each > 2 or stage_count > taken else each
    else:
        each = min(each, 2)
    flags.put(LAYERS, ranks * chunks * each - taken)
    if PER_CHUNK in flags:
        flags.put(PER_CHUNK, each)


def _fit_ends(flags: Flags, original: Flags, ranks: int, chunks: int) -> None:
    """Fit a pipeline whose first or last stage has its own number of layers."""
    ends = [flag for flag in (FIRST, LAST) if flag in original]
    rest = original.number(LAYERS) - sum(map(original.number, ends))
    counts = [_share(original.number(flag), chunks_of(original), flag, CHUNKS) for flag in ends]
    others = (original.number(PIPELINE) - len(ends)) * chunks_of(original)
    middle = _share(rest, others, "the other layers", "the other stages") if rest or others else 0
    fitted = _reduced_counts([*counts, *[middle] * (ranks - len(ends))], max(*counts, middle))
    for flag, count in zip(ends, fitted, strict=False):
        flags.put(flag, count * chunks)
    flags.put(LAYERS, sum(fitted) * chunks)


def _fit_layout(job: Job, ranks: int, chunks: int) -> None:
    """Fit an explicit pipeline layout, by keeping its first stages and its last two."""
    original = _layout_stages(job.flags)
    kept = _kept_stages(original, ranks * chunks)
    counts = _reduced_counts(
        [stage.count("t") for stage in kept], max(stage.count("t") for stage in original)
    )
    predicting = [stage.count("m") for stage in kept]
    if (total := "".join(original).count("m")) and (
        sum(predicting) < total or any(predicting[::ranks])
    ):
        predicting = [0] * (len(kept) - 1) + [total]
        job.unchecked[LAYOUT] = f"multi-token prediction has a stage of its own: {_NEEDS_MIDDLE}"
    layout = "|".join("t" * t + "m" * m for t, m in zip(counts, predicting, strict=True))
    job.flags.put(LAYOUT, f"E{layout}L")
    job.flags.put(LAYERS, sum(counts))


def _kept_stages(stages: list[str], count: int) -> list[str]:
    """Return the first stages and the last two, or the first and the last if only two stay."""
    return [*stages[: count - 2], *stages[-2:]] if count > 2 else [stages[0], stages[-1]]


def _reduced_counts(counts: list[int], largest: int) -> list[int]:
    """Reduce each stage's layer count to at most 4, and keep which stages are larger than which.

    `largest` is the size of the original job's largest stage. If that had several layers, so does
    at least one of the returned stages.
    """
    several = sorted({count for count in counts if count > 1})
    fitted = [min(2 + several.index(count), 4) if count > 1 else count for count in counts]
    return fitted if several else [max(fitted[0], min(largest, 2)), *fitted[1:]]


def _slots(flags: Flags) -> int:
    """Return the number of layers, plus the embedding and the loss if each counts as a layer."""
    return flags.number(LAYERS) + sum(flag in flags for flag in ACCOUNTS)


def _share(count: int, parts: int, what: str, by: str) -> int:
    """Return `count // parts`, or raise an error that names both if the division is not exact."""
    if count <= 0 or parts <= 0 or count % parts:
        raise UsageError(
            f"{what} ({count}) cannot be divided evenly by {by} ({parts}), so Megatron would "
            "refuse this job too. Change one of them, in the file or after `--`."
        )
    return count // parts


def fit_patterns(flags: Flags, layers: int) -> None:
    """Rewrite each per-layer flag for a model with this many layers."""
    for flag in filter(flags.__contains__, _PERIODIC):
        if "[" in flags.text(flag):
            fitted = resampled(pattern(flags, flag), layers)
        else:
            period = min(flags.number(flag), 2)
            flags.put(flag, period)
            if flag != "--no-rope-freq" or not period or not layers % period:
                continue
            fitted = [index % 2 for index in range(layers)]
        flags.put(flag, f"[{','.join(map(str, fitted))}]")
    if len(kinds := flags.get("--cp-comm-type", ())) > 1:
        flags.put("--cp-comm-type", *resampled(list(kinds), layers))


def keep_last_layer(flags: Flags, own: Flags) -> None:
    """Make the last layer dense or MoE, as it is in the original flags `own`.

    Multi-token prediction and overlapped expert communication both depend on the last layer's kind.
    """
    layers = flags.number(LAYERS)
    if _MOE in flags and layers > 1 and ends_dense(flags) != ends_dense(own):
        kinds = ((layers - index + ends_dense(own)) % 2 for index in range(layers))
        flags.put(_MOE, f"[{','.join(map(str, kinds))}]")


def has_dense_layers(flags: Flags) -> bool:
    """Return whether an MoE model also has dense layers."""
    return 0 in pattern(flags, _MOE) if "[" in flags.text(_MOE) else flags.number(_MOE) > 1


def ends_dense(flags: Flags) -> bool:
    """Return whether the last layer of an MoE model is dense."""
    if "[" in flags.text(_MOE):
        return not pattern(flags, _MOE)[-1]
    return bool((flags.number(LAYERS) - 1) % max(1, flags.number(_MOE)))


def resampled(values: list[T], length: int) -> list[T]:
    """Return `values` stretched or shortened to `length`.

    Each run of equal values becomes one value, and the longest run fills the remaining places. If
    there are too many runs, the first ones and the last one are kept.
    """
    if len(values) == length:
        return values
    runs = [(value, len(list(alike))) for value, alike in groupby(values)]
    del runs[length - 1 : -1]
    longest = max(range(len(runs)), key=lambda index: runs[index][1])
    kept = [value for value, _ in runs]
    return kept[:longest] + [kept[longest]] * (length - len(runs)) + kept[longest:]


def pattern(flags: Flags, flag: str) -> list[int]:
    """Evaluate a flag's list expression, such as `([0]*3+[1]*58)`, without running it as Python."""
    text = re.sub(r"[\\\s]", "", flags.text(flag))
    try:
        found = _value(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        found = None
    if not found or not isinstance(found, list):
        raise UsageError(
            f"{flag} is {text!r}. Megatron takes a number, or a list such as ([0]*3+[1]*9) of "
            f"up to {MAX_LAYERS:,} layers."
        )
    return found


def _value(node: ast.expr) -> int | list[int]:
    """Evaluate integers, lists, `+` and `*`. Raise ValueError for anything else or too large."""
    match node:
        case ast.Constant(int(whole)) if whole <= MAX_LAYERS:
            return whole
        case ast.List(items) if all(isinstance(item, ast.Constant) for item in items):
            return [number for item in items if isinstance(number := _value(item), int)]
        case ast.BinOp(left, ast.Add() | ast.Mult() as sign, right):
            a, b = _value(left), _value(right)
            sizes = [side if isinstance(side, int) else len(side) for side in (a, b)]
            if (sum(sizes) if isinstance(sign, ast.Add) else sizes[0] * sizes[1]) <= MAX_LAYERS:
                return a + b if isinstance(sign, ast.Add) else a * b  # type: ignore[operator]
    raise ValueError
