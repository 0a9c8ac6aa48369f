"""The call of `make_graphed_callables`, and the samples that it takes."""

from typing import Any

import torch
from torch import Tensor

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
    # Lists, which releases before 2.12 need for buffer reuse. No step of training has number 0.
    graphed = api.make_graphed_callables(
        tuple(layers),
        [samples(case, examples, index, microbatch) for index, microbatch in case.slots],
        **api.arguments,
        **(
            {"sample_kwargs": [keywords(case, tables, index, 0, m) for index, m in case.slots]}
            if case.has_keywords or case.reuse_buffers
            else {}
        ),
        **({api.recipe_argument: recipe} if case.quantized else {}),
        **({api.cache_argument: True} if cached else {}),
    )
    return dict(zip(case.slots, graphed, strict=True))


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
