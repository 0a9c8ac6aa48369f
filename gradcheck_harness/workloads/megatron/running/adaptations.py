"""All that is changed in Megatron's surroundings. Both runs get the same, but for the graph.py."""

import ctypes
import inspect
import sys
from collections.abc import Callable
from functools import partial, partialmethod
from types import ModuleType
from typing import Any

from ....core.errors import Unsupported
from ....core.gaps import Gap
from ....devices.cuda import swap_in
from ....devices.emulation.loader import te_function
from ....devices.machine import installed_version
from ....devices.recipes import require_recipe
from ....record.live.imports import after_import
from ....record.live.link import Link
from ....sources.files import GraphSource
from ....sources.releases import NEWEST_TESTED, predates
from ..case import recipe_of
from ..jobs.graphs import impl_of
from ..jobs.job import Flags
from .builds import adapt_builds

_NAME = "make_graphed_callables"
_CU_CTX_SCHED_BLOCKING_SYNC = 4
_NO_APEX = "APEX is not installed, so the output layer adds up its gradient without fusion."


def adapt(flags: Flags, source: GraphSource | None, link: Link) -> None:
    if not link.order.emulated:
        if recipe := recipe_of(flags):
            require_recipe(recipe)
        _sleep_while_waiting()
    adapt_builds(flags)
    after_import("megatron.core.tensor_parallel.layers", partial(_do_without_apex, flags, link))
    after_import("triton.runtime.autotuner", _tune_alike)
    after_import("torch._inductor.config", _compile_in_this_process)
    if source and source.is_swapped:
        if "--delay-wgrad-compute" in flags and "backward_dw" not in source.names():
            raise Unsupported(f"the graph.py of {source.name} has no delayed weight gradients")
        swap = partial(_swap, partial(_make_graphs, source, link))
        after_import("transformer_engine.pytorch.graph", swap)


def _sleep_while_waiting() -> None:
    """Ranks on one GPU mostly wait for their turn, and by default each would spin on a core."""
    driver = ctypes.CDLL("libcuda.so.1")
    driver.cuInit(0)
    driver.cuDevicePrimaryCtxSetFlags_v2(0, _CU_CTX_SCHED_BLOCKING_SYNC)


def _do_without_apex(flags: Flags, link: Link, layers: Any) -> None:
    """Only Megatron's own linear layers need it for fused accumulation. TE's keep theirs."""
    if getattr(layers, "_grad_accum_fusion_available", True):
        return
    layers._grad_accum_fusion_available = True

    def build_unfused(layer: Any, build: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        build(layer, *args, **kwargs)
        if layer.gradient_accumulation_fusion and impl_of(flags) == "full_iteration":
            link.remarks.gaps.append(Gap("flag", _NO_APEX))  # Only this graph holds that layer.
        elif layer.gradient_accumulation_fusion:
            link.remarks.notes.append(_NO_APEX)
        layer.gradient_accumulation_fusion = False

    for linear in (layers.ColumnParallelLinear, layers.RowParallelLinear):
        linear.__init__ = partialmethod(build_unfused, linear.__init__)


def _tune_alike(autotuner: Any) -> None:
    """On a shared GPU the timings are slow to take, and two runs would choose differently."""
    prune = autotuner.Autotuner.prune_configs
    autotuner.Autotuner.prune_configs = lambda *args, **kwargs: prune(*args, **kwargs)[:1]


def _compile_in_this_process(inductor: Any) -> None:
    """Or each rank starts a compiler for each core."""
    inductor.compile_threads = 1


def _swap(function: object, graph: ModuleType) -> None:
    for home in (graph, sys.modules["transformer_engine.pytorch"]):
        setattr(home, _NAME, function)


def _make_graphs(source: GraphSource, link: Link, *args: Any, **given: Any) -> Any:
    """Call the source's function without the arguments that it lacks, if it is an older release.

    Megatron picks its arguments by the installed TE's version. Any other file gets them all, since
    one that has renamed an argument would break the real job too.
    """
    make = te_function(source) if link.order.emulated else swap_in(source.code())[_NAME]
    offered = inspect.signature(make).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in offered.values())
    if takes_any or not (source.is_release and predates(source.name, _installed_release())):
        return make(*args, **given)
    if (
        len(set(given.get("_num_layers_per_chunk", ()))) > 1
        and "_num_layers_per_chunk" not in offered
    ):
        raise Unsupported(f"the graph.py of {source.name} has no uneven chunks")
    switches, switch = given.get("fp8_enabled"), offered.get("fp8_enabled")
    if isinstance(switches, tuple) and switch and switch.annotation in (bool, "bool"):
        if len(set(switches)) > 1:
            raise Unsupported(f"the graph.py of {source.name} has one FP8 switch for all layers")
        given["fp8_enabled"] = switches[0]
    for name in sorted(given.keys() - offered.keys()):
        text = f"The graph.py of {source.name} has no `{name}`, so it ran without that argument."
        link.remarks.gaps.append(Gap("argument", text))
    return make(*args, **{name: value for name, value in given.items() if name in offered})


def _installed_release() -> str:
    return installed_version("transformer-engine") or NEWEST_TESTED
