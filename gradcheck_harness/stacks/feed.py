"""The data of a run: a function of seed, step and microbatch, and never of the global generator."""

import zlib
from typing import Any

import torch
from torch import Tensor

from ..cases.case import Case
from ..errors import UsageError
from .own import load_factory
from .spec import LayerSpec

SAMPLE_STEP = 0
"""Capture draws from this step. Training counts from 1, so it never sees a sample."""


class Feed:
    def __init__(self, case: Case, device: torch.device) -> None:
        self._case = case
        self._generator = torch.Generator(device)
        self._tables: dict[int, Tensor] = {}
        factory = load_factory(case.model) if case.own_model else None
        self._make_inputs = getattr(factory, "make_inputs", None)
        self._make_kwargs = getattr(factory, "make_kwargs", None)

    def inputs(self, spec: LayerSpec, step: int, microbatch: int) -> tuple[Tensor, ...]:
        """Return the first layer's positional arguments."""
        generator = self._seeded("inputs", step, microbatch)
        if self._make_inputs is None:
            shape = spec.seq_len, spec.batch_size, spec.hidden_size
            return (torch.randn(shape, dtype=spec.dtype, device=spec.device, generator=generator),)
        made = self._make_inputs(spec, generator)
        inputs = tuple(made) if isinstance(made, tuple | list) else (made,)
        if not inputs or not all(isinstance(item, Tensor) for item in inputs):
            raise UsageError("make_inputs must return a tensor or a tuple of tensors.")
        return inputs

    def kwargs(self, spec: LayerSpec, step: int, microbatch: int) -> dict[str, Any]:
        """Return a layer's tensor keyword arguments."""
        if self._make_kwargs is not None:
            made = self._make_kwargs(spec, self._seeded("kwargs", step, microbatch, spec.index))
            if not isinstance(made, dict) or not all(map(_holds_tensors, made.values())):
                raise UsageError(
                    "make_kwargs must return a dict of tensors or tuples of tensors, since nothing "
                    "else reaches a graph. Set other arguments in the factory."
                )
            return made
        kwargs = {}
        if self._case.mask != "none":
            owner = spec.chunk if self._case.mask == "per_chunk" else 0
            kwargs["attention_mask"] = self._mask(spec, step, microbatch, owner)
        if self._case.rotary != "none":
            owner = spec.chunk if self._case.rotary == "per_chunk" else 0
            kwargs["rotary_pos_emb"] = self._rotary_table(spec, owner)
        return kwargs

    def noise(self, like: Tensor, *key: object) -> Tensor:
        """Return random values with the layout of `like`."""
        return torch.empty_like(like).normal_(generator=self._seeded(*key))

    def _seeded(self, *key: object) -> torch.Generator:
        return self._generator.manual_seed(zlib.crc32(repr((self._case.seed, *key)).encode()))

    def _mask(self, spec: LayerSpec, *key: int) -> Tensor:
        shape = spec.batch_size, 1, spec.seq_len, spec.seq_len
        hidden = torch.rand(shape, device=spec.device, generator=self._seeded("mask", *key)) < 0.5
        hidden.diagonal(dim1=-2, dim2=-1).fill_(False)  # a row with nothing visible gives NaN
        return hidden

    def _rotary_table(self, spec: LayerSpec, owner: int) -> Tensor:
        # One tensor serves as the sample and at every replay, as Megatron's cached table does.
        if owner not in self._tables:
            size = spec.hidden_size // spec.heads
            exponents = torch.arange(0, size, 2, device=spec.device) / size
            positions = torch.arange(spec.seq_len, device=spec.device)
            angles = positions[:, None] / (10_000 * (1 + 9 * owner)) ** exponents
            self._tables[owner] = torch.cat((angles, angles), -1).view(spec.seq_len, 1, 1, size)
        return self._tables[owner]


def _holds_tensors(value: object) -> bool:
    items = value if isinstance(value, tuple | list) else (value,)
    return all(isinstance(item, Tensor) for item in items)
