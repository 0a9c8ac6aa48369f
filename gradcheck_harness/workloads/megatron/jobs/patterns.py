"""Flags that say something of each layer, and how they follow a change of depth."""

import ast
import re
from itertools import groupby
from typing import TypeVar

from ....core.errors import UsageError
from ....core.limits import MAX_LAYERS
from .job import Flags
from .names import LAYERS

T = TypeVar("T")
_PERIODIC = (
    "--moe-layer-freq",
    "--no-rope-freq",
    "--linear-attention-freq",
    "--window-attn-skip-freq",
)
"""Each is a period, or a list with a number for each layer."""


def fit_patterns(flags: Flags, layers: int) -> None:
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
    """Its kind matters to multi-token prediction and to the experts' overlap."""
    flag, layers = "--moe-layer-freq", flags.number(LAYERS)
    if flag in flags and layers > 1 and ends_dense(flags) != ends_dense(own):
        kinds = ((layers - index + ends_dense(own)) % 2 for index in range(layers))
        flags.put(flag, f"[{','.join(map(str, kinds))}]")


def has_dense_layers(flags: Flags) -> bool:
    flag = "--moe-layer-freq"
    return 0 in pattern(flags, flag) if "[" in flags.text(flag) else flags.number(flag) > 1


def ends_dense(flags: Flags) -> bool:
    flag = "--moe-layer-freq"
    if "[" in flags.text(flag):
        return not pattern(flags, flag)[-1]
    return bool((flags.number(LAYERS) - 1) % max(1, flags.number(flag)))


def resampled(values: list[T], length: int) -> list[T]:
    """Keep the runs of like layers in their order, and let the longest take up the slack."""
    if len(values) == length:
        return values
    runs = [(value, len(list(alike))) for value, alike in groupby(values)]
    del runs[length - 1 : -1]
    longest = max(range(len(runs)), key=lambda index: runs[index][1])
    return [
        value
        for index, (value, _) in enumerate(runs)
        for _ in range(1 + (length - len(runs)) * (index == longest))
    ]


def pattern(flags: Flags, flag: str) -> list[int]:
    """Read such as `([0]*3+[1]*58)`, which Megatron hands to Python."""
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
