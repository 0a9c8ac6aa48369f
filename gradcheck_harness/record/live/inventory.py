"""The tensors that a script's first run found, so that later runs give them the same names."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.failure import TensorKind
from ..recorder import Role

Names = list[tuple[str, tuple[int, ...]]]
"""Parameters and their shapes, in the order in which they were first updated."""


class Registered(NamedTuple):
    """A parameter or a buffer of a module that no optimizer updates."""

    name: str
    kind: TensorKind
    role: Role
    signature: tuple[object, ...]
    """Identifies the tensor if its name differs between runs: its module's class, its attribute,
    its shape, and the step in which it was first seen.
    """


@dataclass
class Inventory:
    """The tensors and the reading lines that one process has found."""

    optimized: Names = field(default_factory=list)
    updated_by_hand: Names = field(default_factory=list)
    registered: list[Registered] = field(default_factory=list)
    loose: dict[tuple[str, ...], Role] = field(default_factory=dict)
    """The routes from the script's variables to tensors that no module holds."""
    early_lines: dict[str, bool] = field(default_factory=dict)
    """For each line that reads a tensor's value: whether it runs before its step's update."""
