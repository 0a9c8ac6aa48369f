"""What the worker and the script's processes tell each other, besides `Step`s."""

from typing import Literal, NamedTuple

from ...core.failure import Failure
from ...core.reference import Run
from ..recorder import Remarks, Request
from .inventory import Inventory

ORDER = "order.pickle"

ByHand = Literal["without an optimizer", "until an optimizer steps", "never"]
"""When to look for weights that are updated by hand."""


class Order(NamedTuple):
    """What every process of one run is to do."""

    run: Run
    request: Request
    emulated: bool
    two_commands: bool
    """Whether the user gave the eager run a command of its own."""
    strict_kernels: bool = True
    """Whether an operation that has no deterministic kernel raises."""
    undone_steps: int = 0
    """The first steps, which are a warm-up that the script takes back."""
    by_hand: ByHand = "never"


class FirstInventory(NamedTuple):
    """A process asks for the first run's inventory before it takes a step."""

    rank: int


class Hello(NamedTuple):
    """A process takes its first optimizer step."""

    pid: int
    rank: int
    world_size: int


class Welcome(NamedTuple):
    """An earlier process of the command may have trained as this rank."""

    next_step: int
    remarks: Remarks
    inventory: Inventory | None
    """That of the first run, or None in that run."""


class Stepping(NamedTuple):
    step: int


class Finished(NamedTuple):
    remarks: Remarks
    inventory: Inventory
    at_limit: bool
    """If so, it waits for leave to exit, since the other ranks may still need it."""


class Failed(NamedTuple):
    failure: Failure
    trace: str


class Lacks(NamedTuple):
    """The machine or the graph.py lacks something, so the case is skipped."""

    text: str
