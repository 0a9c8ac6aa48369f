"""The data of a run. It depends on the seed, step and microbatch, never on the global generator."""

import zlib
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from . import checks
from .setup import Setup, layer_spec


def seeded(case: Setup, *key: object) -> torch.Generator:
    """Return a generator that gives the same numbers for the same key."""
    return torch.Generator(case.device).manual_seed(zlib.crc32(repr((case.seed, *key)).encode()))


def noise(case: Setup, like: Tensor, *key: object) -> Tensor:
    """Return random values in the shape of `like`."""
    return torch.empty_like(like).normal_(generator=seeded(case, *key))


def activations(case: Setup, *key: object) -> Tensor:
    """Return a random input for a layer."""
    return torch.randn(
        case.shape, dtype=case.torch_dtype, device=case.device, generator=seeded(case, *key)
    )


def first_inputs(case: Setup, step: int, microbatch: int) -> list[Tensor]:
    """Return the first layer's inputs for one microbatch."""
    if not case.makes_inputs:
        return [activations(case, "inputs", step, microbatch)]
    made = case.factory.make_inputs(layer_spec(case, 0), seeded(case, "inputs", step, microbatch))
    inputs = list(made) if isinstance(made, tuple | list) else [made]
    checks.check_inputs(inputs)
    return inputs


def keywords(case: Setup, tables: list[Tensor], index: int, step: int, microbatch: int) -> Any:
    """Return a layer's keyword arguments that hold tensors."""
    if case.makes_keywords:
        generator = seeded(case, "kwargs", step, microbatch, index)
        made = case.factory.make_kwargs(layer_spec(case, index), generator)
        checks.check_keywords(case, index, made)
        return {key: tree_map(new_leaf, item) for key, item in made.items() if has_tensor(item)}
    return {
        **({"attention_mask": mask(case, index, step, microbatch)} if case.mask != "none" else {}),
        **(
            {
                "rotary_pos_emb": tables[
                    case.layer_chunks[index] if case.rotary == "per_chunk" else 0
                ]
            }
            if case.rotary != "none"
            else {}
        ),
    }


def constant_keywords(case: Setup, index: int) -> dict[str, Any]:
    """Return a layer's keyword arguments that hold no tensor."""
    made = case.factory.make_kwargs(layer_spec(case, index), seeded(case, "kwargs", 0, 0, index))
    checks.check_keywords(case, index, made)
    return {key: item for key, item in made.items() if not has_tensor(item)}


def has_tensor(item: object) -> bool:
    """Return whether the item is or contains a tensor."""
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(item))


def new_leaf(tensor: Tensor) -> Tensor:
    """Return a trainable tensor as a new leaf, with no gradient yet."""
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


def mask(case: Setup, index: int, *key: int) -> Tensor:
    """Return a random attention mask, in which True hides a position."""
    generator = seeded(
        case, "mask", *key, case.layer_chunks[index] if case.mask == "per_chunk" else 0
    )
    shape = case.batch_size, 1, case.seq_len, case.seq_len
    hidden = torch.rand(shape, device=case.device, generator=generator) < 0.5
    hidden.diagonal(dim1=-2, dim2=-1).fill_(False)  # A fully masked row would give NaN.
    return hidden


def rotary_table(case: Setup, chunk: int) -> Tensor:
    """Return a chunk's rotary angles. As in Megatron, capture and all replays share the tensor."""
    size = case.hidden_size // case.heads
    wavelengths = (10_000 * (1 + 9 * chunk)) ** (
        torch.arange(0, size, 2, device=case.device) / size
    )
    angles = torch.arange(case.seq_len, device=case.device)[:, None] / wavelengths
    return torch.cat((angles, angles), -1).view(case.seq_len, 1, 1, size)
