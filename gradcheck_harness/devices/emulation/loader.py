"""Runs an unedited graph.py on the CPU, leaving `sys.modules` and `torch` alone.

The file sees the stand-ins below in place of `torch.cuda` and the rest of Transformer Engine.
"""

import builtins
import inspect
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from ...sources.files import GraphSource
from ...sources.imports import full_name
from . import streams
from .errors import BrokenImport, EmulationGap, Refused
from .graph import Graph, capture
from .hosts import Sides, synchronize
from .pool import MemoryPool, address


class _Overlay:
    """A module with a few names replaced."""

    def __init__(self, module: object, **replacements: object) -> None:
        vars(self).update(replacements, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _Partial(SimpleNamespace):
    """Stands in for part of a module or class. Using any other part raises `EmulationGap`."""

    def __getattr__(self, name: str) -> Any:
        real = vars(self).get("_real")
        if real is not None:
            getattr(real, name)  # if the real one lacks it too, the fault is in graph.py
        raise EmulationGap(f"{self._title}.{name}")


def _nothing(*_: object, **__: object) -> None: ...


def _no_scope(*_: object, **__: object) -> nullcontext[None]:
    return nullcontext()


def _wait(*_: object, **__: object) -> None:
    streams.Caller.is_busy = False


def _synchronize(*_: object, **__: object) -> None:
    synchronize()
    _wait()


def _on_stream(stream: object) -> AbstractContextManager[None]:
    if isinstance(stream, streams.Stream):
        return stream
    return nullcontext() if stream in (None, _CURRENT_STREAM) else streams.side_stream()


class _InOrder(nullcontext[None]):
    """Stands in for a stream or an event.

    The CPU runs everything in order, so only waits matter.
    """

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()
        self.record()

    wait = staticmethod(_wait)
    synchronize = staticmethod(_synchronize)

    def wait_stream(self, *others: object, **_: object) -> None:
        _wait()
        for other in others:
            if isinstance(other, streams.Stream | streams.Event):
                other.synchronize()

    wait_event = wait_stream

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_InOrder") -> float:
        return 1000 * (end._recorded - self._recorded)

    def record(self, *_: object) -> None:
        self._recorded = time.perf_counter()

    def record_event(self, *_: object) -> "_InOrder":
        return self


_CURRENT_STREAM = _InOrder()

CUDA_GRAPHS: dict[str, Any] = {
    "CUDAGraph": Graph,
    "graph": capture,
    "graph_pool_handle": MemoryPool,
    "is_current_stream_capturing": lambda: Sides.capturing,
    "Stream": _InOrder,
    "Event": _InOrder,
    "stream": _on_stream,
    "current_stream": lambda *_, **__: _CURRENT_STREAM,
    "default_stream": lambda *_, **__: _CURRENT_STREAM,
    "synchronize": _synchronize,
}
"""The names in `torch.cuda` that making and replaying graphs takes."""

TORCH = _Overlay(
    torch,
    _C=_Overlay(torch._C, _graph_pool_handle=MemoryPool),
    is_autocast_enabled=lambda *_: torch.is_autocast_enabled("cpu"),
    cuda=_Partial(
        _title="torch.cuda",
        _real=torch.cuda,
        **CUDA_GRAPHS,
        device=_no_scope,
        empty_cache=_nothing,
        nvtx=_Partial(
            _title="torch.cuda.nvtx", range=_no_scope, range_push=_nothing, range_pop=_nothing
        ),
        is_available=lambda: True,
        current_device=lambda: 0,
        default_generators=(torch.default_generator,),
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
        set_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
    ),
)


def _make_weak_ref(value: Any) -> Any:
    # TE rebuilds a tensor from its pointer, dtype and shape, so the strides are lost here too.
    return tree_map_only(
        torch.Tensor, lambda t: address(t, torch.empty(t.shape, device="meta").stride()), value
    )


class BaseModule(torch.nn.Module):
    """Stands in for `TransformerEngineBaseModule`, the class that graph.py looks for."""

    primary_weights_in_fp8 = False

    def get_fp8_meta_tensors(self) -> None:
        """Return no FP8 state. Old releases ask for it even with FP8 off."""

    def reset_fp8_meta_tensors(self, saved: None = None) -> None:
        """Restore nothing, since `get_fp8_meta_tensors` saves nothing."""


class Operation(torch.nn.Module):
    """Stands in for `BasicOperation`, the base of TE's norms, which has no `need_backward_dw`."""

    # Old releases save FP8 state even with FP8 off.
    pre_forward = pre_first_forward = reset_recipe_state = staticmethod(_nothing)
    _save_fp8_metas = _load_fp8_metas = staticmethod(_nothing)


class _Fp8State(_Partial):
    def __getattr__(self, name: str) -> Any:
        """With FP8 off, nothing reads what a setter would set."""
        return _nothing if name.startswith("set_") else super().__getattr__(name)


class _Absent(type):
    """A class with no instances, which is all that `isinstance` and annotations need."""

    def __call__(cls, *_: object, **__: object) -> None:
        raise EmulationGap(f"TE's {cls.__name__}")

    def __getattr__(cls, name: str) -> Any:
        raise EmulationGap(f"TE's {cls.__name__}.{name}")


class _TransformerEngine:
    """Stands in for every TE module, the C++ extension included, with FP8 off."""

    TransformerEngineBaseModule, BasicOperation = BaseModule, Operation
    FP8GlobalStateManager = _Fp8State(
        _title="TE's FP8GlobalStateManager",
        is_fp8_enabled=lambda: False,
        is_first_fp8_module=lambda: False,
    )
    autocast = fp8_autocast = staticmethod(_no_scope)
    make_weak_ref = staticmethod(_make_weak_ref)
    get_default_fp8_recipe = staticmethod(lambda: SimpleNamespace(amax_history_len=0))
    get_all_rng_states = staticmethod(lambda: Graph.tracked)
    graph_safe_rng_available = staticmethod(lambda: True)

    def __getattr__(self, name: str) -> type:
        return _Absent(name, (), {})


TRANSFORMER_ENGINE = _TransformerEngine()


def te_function(source: GraphSource) -> Callable[..., Any]:
    """Load a graph.py against the stand-ins, and return its `make_graphed_callables`."""
    namespace: dict[str, Any] = {
        "__name__": "gradcheck_graph",
        "__file__": source.origin,
        "__builtins__": vars(builtins) | {"__import__": partial(_import, source.broken_imports)},
    }
    exec(source.code(), namespace)
    function: Callable[..., Any] = namespace["make_graphed_callables"]
    if not (is_capturing := namespace.get("is_graph_capturing")):
        return function

    @wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        """Call the function, and check its capture flag and its waits for the caller's stream.

        TE's layers depend on that flag, and a GPU on those waits. Our CPU layers would notice
        neither.
        """
        with (
            mock.patch.object(Graph, "is_announced", is_capturing),
            mock.patch.object(streams.Caller, "is_busy", True),
        ):
            graphed = function(*args, **kwargs)
        if is_capturing():
            raise Refused("is_graph_capturing() is still true after the capture")
        return graphed

    return checked


def torch_function() -> Callable[..., Any]:
    """Return torch's own `make_graphed_callables`, bound to the emulated graphs."""
    real = inspect.unwrap(torch.cuda.make_graphed_callables)
    namespace = real.__globals__ | {
        "torch": TORCH,
        "graph_pool_handle": MemoryPool,
        "CUDAGraph": Graph,
        "graph": capture,
    }
    function = FunctionType(real.__code__, namespace, real.__name__, real.__defaults__)
    function.__kwdefaults__ = real.__kwdefaults__
    return function


def _import(
    broken: frozenset[str],
    name: str,
    scope: Any = None,
    local_scope: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    if level or name.startswith("transformer_engine"):
        package = full_name(name, level)
        for target in package, *(f"{package}.{item}" for item in fromlist or ()):
            if target in broken:
                raise BrokenImport(target)
        if "*" in (fromlist or ()):
            raise EmulationGap(f"`from {package} import *`")
        return TRANSFORMER_ENGINE
    module = builtins.__import__(name, scope, local_scope, fromlist)
    if module is torch:
        return TORCH
    return {"torch._C": TORCH._C, "torch.cuda": TORCH.cuda}.get(module.__name__, module)
