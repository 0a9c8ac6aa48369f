"""The call of `make_graphed_callables`, and the samples that it takes."""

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
"""A copy of a real input of an own layer, that input's strides, and whether it needs a gradient."""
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
            # Lists, which releases before 2.12 need for reuse. No step of training has number 0.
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
    for layer in layers:
        layer.eval()
    with torch.no_grad():
        yield
    for layer in layers:
        layer.train()


def as_function(layer: Any) -> Any:
    """Its last arguments are the layer's own parameters, so that they get gradients."""
    count = len(list(layer.parameters()))
    return lambda *args, **kwargs: layer(*args[: len(args) - count], **kwargs)


def with_parameters(call: Any, layer: Any) -> Any:
    return lambda *args, **kwargs: call(*args, *layer.parameters(), **kwargs)


def hooks(case: Setup, layers: list[Any]) -> dict[str, Any]:
    """Each layer's factors start wrong. They are 1 when it runs only if every hook has."""

    def shift(direction: str, amount: int, layer: Any) -> None:
        layer.factors[direction] += amount

    if case.capture_hooks == "warmup":  # before 2.19 these run for each callable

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
    """A new leaf with the layout of the real input, since a graph copies into it."""
    dense = stride == example.stride() or 0 in stride
    sample = (
        torch.empty_like(example) if dense else example.new_empty_strided(example.shape, stride)
    )
    if example.is_floating_point():
        return sample.copy_(noise(case, example, "sample", *key)).requires_grad_(requires_grad)
    # Indices must stay in range.
    return sample.copy_(example.flip(tuple(range(example.dim())))).requires_grad_(requires_grad)
