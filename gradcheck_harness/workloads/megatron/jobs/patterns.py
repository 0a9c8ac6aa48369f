"""Adapts the flags that give a value for each layer, such as `--moe-layer-freq`, to a new depth."""

import ast
import re
from itertools import groupby
from typing import TypeVar

from ....core.errors import UsageError
from ....core.limits import MAX_LAYERS
from .job import Flags
from .names import LAYERS

T = TypeVar("T")
_MOE = "--moe-layer-freq"
_PERIODIC = (
    _MOE,
    "--no-rope-freq",
    "--linear-attention-freq",
    "--window-attn-skip-freq",
)
"""Flags that take either a period or a list with one number for each layer."""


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
