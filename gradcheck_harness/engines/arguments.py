"""The arguments of `make_graphed_callables`, as Megatron passes them and a release names them.

What a release offers is read from its function, never from its number.
"""

import inspect
from typing import Any

from ..cases import schedules
from ..cases.case import Case
from ..errors import Unsupported
from .sources import GraphSource


def graph_arguments(
    case: Case, source: GraphSource, signature: inspect.Signature, recipe: object, has_kwargs: bool
) -> dict[str, Any]:
    """Return all arguments but the modules and samples, or raise `Unsupported`.

    The key `sample_kwargs`, where it is to be passed, is there for the caller to fill.
    """
    offered = signature.parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in offered.values())
    arguments: dict[str, Any] = {"num_warmup_iters": case.warmups, "allow_unused_input": True}

    def put(value: object, feature: str, *names: str) -> str:
        name = next((name for name in names if name in offered), names[0] if takes_any else None)
        if name is None:
            raise Unsupported(f"this make_graphed_callables has no {feature} ({names[0]})")
        arguments[name] = value
        return name

    delayed = case.delay_wgrad != "none"
    # These two features changed no signature, so the code itself is asked.
    if delayed and b"backward_dw" not in source.content:
        raise Unsupported("this make_graphed_callables has no delayed weight gradients")
    half_entries = delayed and b"0.5" in source.content

    if case.schedule != "shared":
        order = case.full_order()
        order = order if half_entries else schedules.without_weight_gradients(order)
        put(list(order), "pipeline order", "_order")
        if len(case.layers) > 1 or half_entries or "_num_layers_per_chunk" in offered:
            put(list(case.layers_per_chunk), "uneven chunks", "_num_layers_per_chunk")
    if has_kwargs or case.reuse_buffers:
        put(None, "keyword arguments", "sample_kwargs")
    if case.reuse_buffers:
        put(True, "buffer reuse", "_reuse_graph_input_output_buffers")
    # A release without this argument never clones, which is what the case asks for.
    if not case.clone_grads and ("clone_param_grads_on_return" in offered or takes_any):
        arguments["clone_param_grads_on_return"] = False
    if case.weight_cache:
        put(True, "weight cache", "cache_quantized_params", "fp8_weight_caching")
    if recipe is not None:
        put(recipe, "FP8", "recipe", "fp8_recipe")
        switch = put(True, "FP8", "enabled", "fp8_enabled")
        if case.first_last_bf16:
            if switch in offered and "tuple" not in str(offered[switch].annotation).lower():
                raise Unsupported("this make_graphed_callables has one FP8 switch for all layers")
            arguments[switch] = case.quantized_layers
    return arguments
