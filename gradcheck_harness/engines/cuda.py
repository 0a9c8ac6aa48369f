"""The CUDA engine: Transformer Engine's layers on real graphs."""

import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
import transformer_engine.pytorch as te
from torch import Tensor, nn
from transformer_engine.common import recipe as recipes
from transformer_engine.pytorch import graph as installed_graph

from ..cases.case import Case
from ..errors import Unsupported
from ..stacks import te_layers
from ..stacks.spec import LayerSpec
from .engine import Engine, MemoryWatch
from .freed_memory import CudaMemoryWatch
from .machine import ATTENTION_SWITCHES, RECIPE_CLASSES
from .sources import GraphSource

_STATE = installed_graph.FP8GlobalStateManager
_AVAILABILITY_CHECKS = {
    "block": "is_fp8_block_scaling_available",
    "mxfp8": "is_mxfp8_available",
    "nvfp4": "is_nvfp4_available",
}
_CACHE_LIMIT_BYTES = 1 << 30


class CudaEngine(Engine):
    def __init__(self) -> None:
        self.device = torch.device("cuda")
        self._users_switches = {k: os.environ.get(k, "1") for k in ATTENTION_SWITCHES.values()}
        attention = importlib.import_module(te.DotProductAttention.__module__)
        self._attention_choice: dict[str, Any] = attention._attention_backends
        # Backward then runs on the calling thread: the same kernels, without a hand-over each time.
        torch.autograd.set_multithreading_enabled(False)

    def require(self, case: Case) -> None:
        if case.dtype == "fp64" and not case.own_model:
            raise Unsupported("TE's kernels have no fp64")
        if case.recipe != "none":
            class_name = RECIPE_CLASSES[case.recipe]
            check = _AVAILABILITY_CHECKS.get(case.recipe, "is_fp8_available")
            if not hasattr(recipes, class_name):
                raise Unsupported(f"the installed TE has no {class_name}")
            available, reason = getattr(_STATE, check)()
            if not available:
                raise Unsupported(f"this GPU lacks the {case.recipe} recipe: {reason}")

    def build(self, case: Case, spec: LayerSpec) -> nn.Module:
        return te_layers.build(case, spec)

    def checkpoint(self, module: nn.Module, *args: Tensor, **kwargs: Any) -> Any:
        if any(type(m).__module__.startswith("transformer_engine") for m in module.modules()):
            return te.checkpoint(module, *args, use_reentrant=True, **kwargs)
        # TE hands plain layers to torch, whose reentrant checkpoint takes no keywords.
        return te.checkpoint(lambda *inputs: module(*inputs, **kwargs), *args, use_reentrant=True)

    def graph_function(self, source: GraphSource) -> Callable[..., Any]:
        if source.name == "torch":
            return torch.cuda.make_graphed_callables
        namespace = vars(installed_graph)
        if source.name != "installed":
            namespace = {"__name__": "gradcheck_graph", "__package__": te.__name__}
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                exec(source.code(), namespace)
            # TE's layers ask the installed module whether a capture is under way.
            for name in ("set_capture_start", "set_capture_end", "is_graph_capturing"):
                namespace[name] = getattr(installed_graph, name)
        function: Callable[..., Any] = namespace["make_graphed_callables"]
        return function

    def reset(self, case: Case) -> None:
        _STATE.reset()
        chosen = ATTENTION_SWITCHES.get(case.attention)
        for switch, users in self._users_switches.items():
            os.environ[switch] = str(int(switch == chosen)) if chosen else users
        self._attention_choice["backend_selection_requires_update"] = True
        self._attention_choice.update(
            {f"use_{name}_attention": None for name in ATTENTION_SWITCHES}
        )

    def release_memory(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _CACHE_LIMIT_BYTES:
            torch.cuda.empty_cache()

    def memory_watch(self, trace_frees: bool) -> MemoryWatch:
        has_snapshots = torch.cuda.get_allocator_backend() == "native"
        return CudaMemoryWatch(trace_frees) if has_snapshots else MemoryWatch()

    def recipe(self, case: Case) -> Any:
        return None if case.recipe == "none" else _recipe(case.recipe)

    def autocast(self, case: Case) -> AbstractContextManager[Any]:
        scope: AbstractContextManager[Any]
        if hasattr(te, "autocast"):
            scope = te.autocast(enabled=True, recipe=self.recipe(case))
        else:
            scope = te.fp8_autocast(enabled=True, fp8_recipe=self.recipe(case))
        return scope

    def scaling_state(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        of_ops = getattr(module, "_fp8_metas", None) or {}
        for meta in (getattr(module, "fp8_meta", None), *of_ops.values()):
            for direction in ("scaling_fwd", "scaling_bwd"):
                for name in ("scale", "amax_history"):
                    tensor = getattr((meta or {}).get(direction), name, None)
                    if isinstance(tensor, Tensor):
                        yield f"{direction}.{name}", tensor

    def attention_in_use(self) -> str:
        chosen = self._attention_choice
        return next((name for name in ATTENTION_SWITCHES if chosen[f"use_{name}_attention"]), "")


@cache
def _recipe(name: str) -> Any:
    if name == "delayed":
        return recipes.DelayedScaling(amax_history_len=64, amax_compute_algo="max")
    return getattr(recipes, RECIPE_CLASSES[name])()
