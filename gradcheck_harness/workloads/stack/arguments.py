"""The arguments of `make_graphed_callables`, as Megatron passes them and a release names them.

What a release offers is read from its function, never from its number.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ...cases import schedules
from ...devices.emulation import loader
from ...errors import Unsupported
from ...sources.files import GraphSource
from .setup import Setup
from .spec import layer_spec
from .torch_layers import Linear


@dataclass(frozen=True)
class GraphApi:
    """How one graph.py is called for one case."""

    make_graphed_callables: Callable[..., Any]
    arguments: dict[str, Any]
    """Those that are plain values."""
    cache_argument: str
    recipe_argument: str


def graph_api(case: Setup, source: GraphSource, function: Callable[..., Any]) -> GraphApi:
    """Raise `Unsupported` if the function lacks something that the case needs."""
    offered = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in offered.values())
    arguments: dict[str, Any] = {"num_warmup_iters": case.warmups, "allow_unused_input": True}

    def need(feature: str, *names: str) -> str:
        name = next((name for name in names if name in offered), names[0] if takes_any else None)
        if name is None:
            raise Unsupported(f"this make_graphed_callables has no {feature} ({names[0]})")
        return name

    if case.delayed and "backward_dw" not in source.names():  # it changed no signature
        raise Unsupported("this make_graphed_callables has no delayed weight gradients")
    half_entries = case.delayed and not case.shared and _takes_half_entries(source)

    if not case.shared:
        order = case.full_order()
        order = order if half_entries else schedules.without_weight_gradients(order)
        arguments[need("pipeline order", "_order")] = list(order)
        if len(case.layers) > 1 or half_entries or "_num_layers_per_chunk" in offered:
            arguments[need("uneven chunks", "_num_layers_per_chunk")] = list(case.layers_per_chunk)
    if case.has_keywords or case.reuse_buffers:
        need("keyword arguments", "sample_kwargs")
    if case.reuse_buffers:
        arguments[need("buffer reuse", "_reuse_graph_input_output_buffers")] = True
    # A release without this argument never clones, which is what the case asks for.
    if not case.clone_grads and ("clone_param_grads_on_return" in offered or takes_any):
        arguments["clone_param_grads_on_return"] = False
    cached = (
        need("weight cache", "cache_quantized_params", "fp8_weight_caching") if case.caches else ""
    )
    recipe = need("FP8", "recipe", "fp8_recipe") if case.quantized else ""
    if case.quantized:
        switch = need("FP8", "enabled", "fp8_enabled")
        arguments[switch] = case.quantized_layers if case.first_last_bf16 else True
        per_layer = switch not in offered or offered[switch].annotation not in (bool, "bool")
        if case.first_last_bf16 and not per_layer:
            raise Unsupported("this make_graphed_callables has one FP8 switch for all layers")
    return GraphApi(function, arguments, cached, recipe)


@cache
def _takes_half_entries(source: GraphSource) -> bool:
    """Found by trying on emulated graphs, since this too changed no signature.

    A file that takes neither form of order gets half entries, and the case shows what it raises.
    """
    spec = layer_spec(Setup(delay_wgrad="immediate", dtype="fp32"), 0)

    def captures(order: list[float]) -> bool:
        layer = type("Probe", (Linear,), {})(spec, 1, 1)  # a failed capture leaves a class patched
        sample = torch.ones(1, 1, requires_grad=True)
        try:
            loader.te_function(source)(
                (layer,),
                [(sample,)],
                allow_unused_input=True,
                _order=order,
                _num_layers_per_chunk=[1],
            )
        except Exception:
            return False
        return True

    return captures([1, -1, -1.5]) or not captures([1, -1])
