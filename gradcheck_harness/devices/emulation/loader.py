"""Runs an unedited graph.py against the stand-ins, leaving `sys.modules` and `torch` alone."""

import builtins
import inspect
from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any
from unittest import mock

import torch

from ...sources.files import GraphSource
from .errors import Refused
from .graph import Graph, capture
from .pool import MemoryPool
from .stand_ins import TORCH, TRANSFORMER_ENGINE
from .streams import Caller


def te_function(source: GraphSource) -> Callable[..., Any]:
    """Load a graph.py against the stand-ins, and return its `make_graphed_callables`."""
    namespace: dict[str, Any] = {
        "__name__": "gradcheck_graph",
        "__file__": source.origin,
        "__builtins__": vars(builtins) | {"__import__": _import},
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
            mock.patch.object(Caller, "is_busy", True),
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
    name: str, scope: Any = None, local_scope: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    if level or name.startswith("transformer_engine"):
        return TRANSFORMER_ENGINE
    module = builtins.__import__(name, scope, local_scope, fromlist)
    if module is torch:
        return TORCH
    return {"torch._C": TORCH._C, "torch.cuda": TORCH.cuda}.get(module.__name__, module)
