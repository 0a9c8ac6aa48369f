"""Keeping the recorder out of what `torch.compile` compiles, without importing the compiler."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch

from ...core.patches import require
from .imports import after_import

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_dynamo: list[Any] = []
"""`torch._dynamo`, once the script has imported it."""
_waiting: list[Callable[[Any], object]] = []


@cache
def watch_for_compiler() -> None:
    """Make `skipped` and `uncompiled` take effect as soon as the compiler is imported."""

    def arrive(dynamo: Any) -> None:
        require("compiler exclusions")
        _dynamo.append(dynamo)
        while _waiting:
            _waiting.pop()(dynamo)

    after_import("torch._dynamo", arrive)


def skipped(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Keep the compiler from compiling this function. Code that it calls is still compiled."""
    _with_compiler(lambda dynamo: dynamo.eval_frame.skip_code(function.__code__))
    return function


def uncompiled(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Keep the compiler from compiling this function and everything that it calls."""
    current = [function]
    _with_compiler(lambda dynamo: current.append(dynamo.disable(function)))

    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        return current[-1](*args, **kwargs)

    return wraps(function)(skipped(call))


def is_tracing() -> bool:
    """Return whether the compiler is tracing, with modules and backward passes of its own."""
    return torch._guards.TracingContext.try_get() is not None


def _with_compiler(action: Callable[[Any], object]) -> None:
    if _dynamo:
        action(_dynamo[0])
    else:
        _waiting.append(action)
