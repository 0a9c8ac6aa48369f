"""Everything that one run produced."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..results import TensorKind


class Key(NamedTuple):
    name: str
    kind: TensorKind


@dataclass
class StepRecord:
    values: dict[Key, Tensor | None] = field(default_factory=dict)
    """Copies taken at once, in the order of their making."""
    held: dict[Key, Tensor] = field(default_factory=dict)
    """Copies of the same tensors, taken at the last moment when TE promises that they are valid."""

    def add(self, name: str, kind: TensorKind, tensor: Tensor | None) -> Key:
        key = Key(name, kind)
        self.values[key] = None if tensor is None else tensor.detach().clone()
        return key


class Signature(NamedTuple):
    """What a layer is called with, from which its samples take their layout."""

    example: Tensor
    stride: tuple[int, ...]
    requires_grad: bool


@dataclass
class Trace:
    steps: list[StepRecord] = field(default_factory=list)
    signatures: dict[int, list[Signature]] = field(default_factory=dict)
    has_kwargs: bool = False
    attention: str = ""
    stray_write: str = ""
    """The freed tensor that a graph wrote to, in words."""
