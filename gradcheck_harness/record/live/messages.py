"""The messages between the worker and the checked program's processes, other than steps."""

from typing import Literal, NamedTuple

from ...core.failure import Failure
from ...core.reference import Run
from ..recorder import Remarks, Request
from .inventory import Inventory

ORDER = "order.pickle"

ByHand = Literal["without an optimizer", "until an optimizer steps", "never"]
"""When to look for weights that are updated by hand."""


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
