"""The arguments of `make_graphed_callables`, as Megatron passes them and each release names them.

What a release supports is read from its function, never from its version number.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from ....core.errors import Unsupported
from ....devices.emulation.loader import te_function
from ....sources.files import GraphSource
from .. import schedules
from .setup import Setup, layer_spec
from .torch_layers import Linear

_DEPRECATED = {
    "enabled": "fp8_enabled",
    "calibrating": "fp8_calibrating",
    "recipe": "fp8_recipe",
    "cache_quantized_params": "fp8_weight_caching",
}


@dataclass(frozen=True)
class GraphApi:
    """How to call one graph.py's `make_graphed_callables` for one case."""

    make_graphed_callables: Callable[..., Any]
    arguments: dict[str, Any]
    """The keyword arguments whose values are plain data."""
    cache_argument: str
    recipe_argument: str


def graph_api(case: Setup, source: GraphSource, function: Callable[..., Any]) -> GraphApi:
    """Return how to call `function`. Raise `Unsupported` if it lacks what the case needs."""
    offered = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in offered.values())
    arguments: dict[str, Any] = {
        "num_warmup_iters": case.warmups,
        "allow_unused_input": case.allow_unused,
    }

    def need(feature: str, *names: str) -> str:
        name = next((name for name in names if name in offered), names[0] if takes_any else None)
        if name is None:
            raise Unsupported(f"this make_graphed_callables has no {feature} ({names[0]})")
        return name

    # These three features do not show in the signature, so the source is searched for their names.
    if case.delayed and "backward_dw" not in source.names():
        raise Unsupported("this make_graphed_callables has no delayed weight gradients")
    if case.recapture and "reset" not in source.names():
        raise Unsupported("this make_graphed_callables has no reset()")
    if case.replay_on != "current" and "cuda_graph_stream" not in source.names():
        raise Unsupported("this make_graphed_callables cannot replay on the caller's stream")
    half_entries = case.delayed and case.schedule != "shared" and _takes_half_entries(source)

    if case.schedule != "shared":
        order = replace(case, microbatches=1).pass_order() if case.shared else case.pass_order()
        order = order if half_entries else schedules.without_weight_gradients(order)
        arguments[need("pipeline order", "_order")] = list(order)
        if case.layer_counts == "number":
            arguments[need("count of layers", "_num_layers_per_chunk")] = case.layers[0]
        elif case.layer_counts == "list" and (
            len(case.layers) > 1 or half_entries or "_num_layers_per_chunk" in offered
        ):
            arguments[need("uneven chunks", "_num_layers_per_chunk")] = list(case.layers_per_chunk)
    if case.has_keywords or case.reuse_buffers:
        need("keyword arguments", "sample_kwargs")
    if case.reuse_buffers:
        arguments[need("buffer reuse", "_reuse_graph_input_output_buffers")] = True
    # A release without this argument never clones, which is what the case asks for.
    if not case.clone_grads and ("clone_param_grads_on_return" in offered or takes_any):
        arguments["clone_param_grads_on_return"] = False
    if case.retain_graph:
        arguments[need("retained graph", "retain_graph_in_backward")] = True
    if case.capture_hooks != "none":
        need(
            "such hooks",
            "pre_warmup_hook" if case.capture_hooks == "warmup" else "capture_time_hooks",
        )

    cached, recipe = _add_fp8(case, arguments, need)
    if case.first_last_bf16 or case.fp8_arguments == "all":
        switch = offered.get(_name(case, need, "enabled"))
        if switch and switch.annotation in (bool, "bool"):
            raise Unsupported("this make_graphed_callables has one FP8 switch for all layers")
    return GraphApi(function, arguments, cached, recipe)


def _add_fp8(case: Setup, arguments: dict[str, Any], need: Callable[..., str]) -> tuple[str, str]:
    """Add the FP8 switches to `arguments`.

    Return the names of the arguments for the weight cache and the recipe, whose values the training
    loop supplies.
    """
    name = partial(_name, case, need)
    if case.fp8_arguments != "needed":
        off = ["enabled", "calibrating", *([] if case.caches else ["cache_quantized_params"])]
        arguments |= dict.fromkeys(map(name, off), False)
    cached = name("cache_quantized_params") if case.caches else ""
    if case.first_last_bf16 or (case.fp8_arguments == "all" and case.call_form != "single"):
        arguments[name("enabled")] = case.quantized_layers
    elif case.quantized:
        arguments[name("enabled")] = True
    return cached, name("recipe") if case.quantized else ""


def _name(case: Setup, need: Callable[..., str], argument: str) -> str:
    """Return this release's name for an FP8 argument, or the deprecated name if the case asks."""
    feature = "weight cache" if argument == "cache_quantized_params" else "FP8"
    old = _DEPRECATED[argument]
    return (
        need(feature, old) if case.fp8_arguments == "deprecated" else need(feature, argument, old)
    )


@cache
def _takes_half_entries(source: GraphSource) -> bool:
    """Return whether the source accepts weight-gradient entries, such as -1.5, in `_order`.

    No signature shows this, so both forms of order are tried on emulated graphs. A source that
    accepts neither is given the half entries, so that the case reports what the source raises.
    """
    spec = layer_spec(Setup(delay_wgrad="immediate", dtype="fp32"), 0)

    def captures(order: list[float]) -> bool:
        # Use a new subclass, because a failed capture leaves the layer's class patched.
        layer = type("Probe", (Linear,), {})(spec, 1, 1)
        sample = torch.ones(1, 1, requires_grad=True)
        try:
            te_function(source)(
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
