"""The messages between the worker and the checked program's processes, other than steps."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...core.failure import Failure, TensorKind
from ...core.reference import Run
from ..recorder import Request, Role
from ..remarks import Remarks

Names = list[tuple[str, tuple[int, ...]]]
"""Parameters and their shapes, in the order in which they were first updated."""

ByHand = Literal["without an optimizer", "until an optimizer steps", "never"]
"""When to look for weights that are updated by hand."""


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


class Order(NamedTuple):
    """The instructions that every process of one run follows."""

    run: Run
    request: Request
    emulated: bool
    two_commands: bool
    """Whether the user gave the eager run a command of its own."""
    strict_kernels: bool = True
    """Whether an operation that has no deterministic kernel raises."""
    undone_steps: int = 0
    """The number of first steps that are a warm-up, whose updates the script undoes."""
    by_hand: ByHand = "never"

    @property
    def reruns_captures(self) -> bool:
        """Whether a graph that is captured by hand runs its Python in place of each replay."""
        return not self.run.graphs and not self.two_commands


class FirstInventory(NamedTuple):
    """A request for the first run's inventory, from a process that has not yet taken a step."""

    rank: int


class Hello(NamedTuple):
    """A process's introduction of itself as a rank."""

    pid: int
    rank: int
    world_size: int


class Welcome(NamedTuple):
    """The answer to `Hello`. It hands over from any earlier process that trained as this rank."""

    next_step: int
    remarks: Remarks
    inventory: Inventory | None
    """The first run's inventory, or None during that run."""


class Stepping(NamedTuple):
    """A sign of life, with the number of steps that the rank has reached."""

    step: int


class Finished(NamedTuple):
    """A rank's last message."""

    remarks: Remarks
    inventory: Inventory
    at_limit: bool
    """Whether the rank stopped at the step limit. If so, it waits for permission to exit, since the
    other ranks may still need it.
    """


class Failed(NamedTuple):
    """A process's failure, with its traceback."""

    failure: Failure
    trace: str


class Lacks(NamedTuple):
    """A report that the machine or the graph.py lacks something, so the case is skipped."""

    text: str
