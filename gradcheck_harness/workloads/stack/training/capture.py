"""Calling `make_graphed_callables`, and making the sample inputs that it takes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import fp8
from .arguments import GraphApi
from .feed import activations, keywords, noise
from .setup import Setup

Example = tuple[Tensor, tuple[int, ...], bool]
"""A copy of a real input of a user's layer, its strides, and whether it needs a gradient."""
Examples = dict[int, list[Example]]


def capture(
    case: Setup,
    api: GraphApi,
    layers: list[Any],
    examples: Examples,
    tables: list[Tensor],
    recipe: Any,
    cached: bool,
) -> dict[tuple[int, int], Any]:
    """Capture the graphs, and return them by layer and microbatch."""
    with (
        evaluating(layers) if case.evaluation == "graphed" else nullcontext(),
        fp8.torch_autocast(case) if case.torch_autocast else nullcontext(),
    ):
        if case.call_form == "single":
            graphed = [
                api.make_graphed_callables(
                    layer,
                    samples(case, examples, index, 0),
                    **api.arguments,
                    **(
                        {"sample_kwargs": keywords(case, tables, index, 0, 0)}
                        if case.has_keywords
                        else {}
                    ),
                    **({api.recipe_argument: recipe} if case.quantized else {}),
                    **({api.cache_argument: True} if cached else {}),
                    **(hooks(case, [layer]) if case.capture_hooks != "none" else {}),
                )
                for index, layer in enumerate(layers)
            ]
        else:
            # The samples are in lists by default, which TE before 2.12 needs for buffer reuse.
            # Their keywords are those of step 0, which training never uses.
            graphed = api.make_graphed_callables(
                tuple(map(as_function, layers)) if case.call_form == "functions" else tuple(layers),
                [(*samples(case, examples, i, m), *layers[i].parameters()) for i, m in case.slots]
                if case.call_form == "functions"
                else tuple(samples(case, examples, index, m) for index, m in case.slots)
                if case.call_form == "tuples"
                else [
                    samples(case, examples, index, microbatch) for index, microbatch in case.slots
                ],
                **api.arguments,
                **(
                    {
                        "sample_kwargs": tuple(
                            keywords(case, tables, i, 0, m) for i, m in case.slots
                        )
                        if case.call_form == "tuples"
                        else [keywords(case, tables, index, 0, m) for index, m in case.slots]
                    }
                    if case.has_keywords or case.reuse_buffers
                    else {}
                ),
                **({api.recipe_argument: recipe} if case.quantized else {}),
                **({api.cache_argument: True} if cached else {}),
                **(hooks(case, layers) if case.capture_hooks != "none" else {}),
            )
    if case.capture_hooks == "layers":
        for layer in layers:
            layer.factors["forward"] += 2
            layer.factors["backward"] += 2
    if case.call_form == "functions":
        graphed = [
            with_parameters(call, layers[i])
            for call, (i, _) in zip(graphed, case.slots, strict=True)
        ]
    return dict(zip(case.slots, graphed, strict=True))


@contextmanager
def evaluating(layers: list[Any]) -> Iterator[None]:
    """Put the layers in evaluation mode, without gradients."""
    for layer in layers:
        layer.eval()
    with torch.no_grad():
        yield
    for layer in layers:
        layer.train()


def as_function(layer: Any) -> Any:
    """Wrap a layer in a function that also takes its parameters, so that they get gradients."""
    count = len(list(layer.parameters()))
    return lambda *args, **kwargs: layer(*args[: len(args) - count], **kwargs)


def with_parameters(call: Any, layer: Any) -> Any:
    """Pass the layer's parameters after the other arguments."""
    return lambda *args, **kwargs: call(*args, *layer.parameters(), **kwargs)


def hooks(case: Setup, layers: list[Any]) -> dict[str, Any]:
    """Return the capture hooks. A layer's factors are 1 when it runs only if every hook has run."""

    def shift(direction: str, amount: int, layer: Any) -> None:
        layer.factors[direction] += amount

    if case.capture_hooks == "warmup":  # Before TE 2.19, these run once for each callable.

        def before_warm_up() -> None:
            for layer in layers:
                layer.factors["forward"] = 2

        def after_warm_up() -> None:
            for layer in layers:
                shift("forward", -1, layer)

        after_warm_up()
        return {"pre_warmup_hook": before_warm_up, "post_warmup_hook": after_warm_up}
    own = {}
    for direction in ("forward", "backward"):
        own[f"{direction}_pre_hooks"] = {0: partial(shift, direction, 2)}
        own[f"{direction}_hooks"] = {0: partial(shift, direction, -2)}
        for layer in layers:
            shift(direction, -2, layer)
    return {"capture_time_hooks": [own] * len(layers)}


def samples(case: Setup, examples: Examples, index: int, microbatch: int) -> tuple[Tensor, ...]:
    """Return the sample inputs for one graph."""
    if case.own_model:
        return tuple(
            sample_like(case, *example, index, microbatch, position)
            for position, example in enumerate(examples[index])
        )
    return (
        activations(case, "sample", index, microbatch, 0).requires_grad_(
            case.input_grad or index > 0
        ),
    )


def sample_like(
    case: Setup, example: Tensor, stride: tuple[int, ...], requires_grad: bool, *key: int
) -> Tensor:
    """Return a new leaf with the real input's layout, since a graph copies into it."""
    dense = stride == example.stride() or 0 in stride
    sample = (
        torch.empty_like(example) if dense else example.new_empty_strided(example.shape, stride)
    )
    if example.is_floating_point():
        return sample.copy_(noise(case, example, "sample", *key)).requires_grad_(requires_grad)
    # These may be indices, which must stay in range, so reorder the real values.
    return sample.copy_(example.flip(tuple(range(example.dim())))).requires_grad_(requires_grad)
