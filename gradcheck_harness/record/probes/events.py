"""What the probes log, as plain data."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...core.origin import Phase, SourceLine

Depth = Literal["operations", "modules"]
"""How finely a run is probed. Operations are always probed together with modules."""
Kind = Literal[
    "enter", "exit", "node", "gradient", "operation", "compiled", "view", "write", "replay"
]
"""What an event stands for.

`enter` and `exit` are the two ends of a module's call. `node` is a node of a backward pass, and
`gradient` is the arrival of a parameter's gradient. `operation` is one of torch's operations, and
`compiled` is a call of code from `torch.compile`. Three kinds have no checksums: `view` selects a
part of a tensor, `write` is an allocation or a collective, whose values are not ready yet, and
`replay` comes just before the events of a replayed graph.
"""
Setting = bool | int | float | str | None
MODE, FP8, AUTOCAST = "the mode", "FP8", "autocast"
"""The labels of a module's settings that are not its arguments."""
Site = tuple[SourceLine, ...]
"""The user's innermost line on the stack, and then any deeper line of a library."""


class Probing(NamedTuple):
    """A request for probes."""

    step: int
    depth: Depth

    @property
    def steps(self) -> range:
        """The steps that are logged.

        The step before shows who wrote the tensors that this step reads. A script's update counts
        as part of the step after, because a step's number advances as its optimizer is called.
        """
        return range(max(1, self.step - 1), self.step + 2)


class Operand(NamedTuple):
    """A tensor that is given to a module or an operation, or that comes out of one."""

    label: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    memory: range
    """The addresses from its first byte to its last."""
    storage: int = 0
    """The address of the allocation that holds it."""
    checksum: int | None = None
    """None if the values were not read."""
    slot: int | None = None
    """While the run lasts: where on the device the checksum is."""
    name: str = ""
    """The name of the parameter or the gradient that has this memory, if any."""

    @property
    def value(self) -> tuple[object, ...]:
        """What two tensors must share to count as equal."""
        return self.dtype, self.shape, self.checksum


class ProbeEvent(NamedTuple):
    """One entry of the log."""

    kind: Kind
    name: str
    phase: Phase = ""
    module: str = ""
    call: int = 0
    """Which of the step's calls of the module this belongs to, from 1. It is 0 inside a graph."""
    site: Site = ()
    inputs: tuple[Operand, ...] = ()
    outputs: tuple[Operand, ...] = ()
    settings: tuple[tuple[str, Setting], ...] = ()
    """The arguments that are not tensors. For a module, also the modes that it runs in."""
    variables: tuple[tuple[str, Setting], ...] = ()
    """The Python numbers that the line mentions, or those that are attributes of the module."""
    is_random: bool = False
    is_on_host: bool = False
    is_on_other_stream: bool = False
    """Whether the operation was called during a capture, on a stream that was not capturing."""
    forward_event: int | None = None
    """In a backward pass without graphs: the position of the event that is differentiated."""
    step: int = 0
    graph: int = 0
    """The number of the graph whose replay this is part of, or 0 outside graphs."""
    replay: int = 0
    """The number of that replay, counted over all graphs."""


@dataclass
class Trace:
    """One rank's events, in execution order."""

    events: list[ProbeEvent] = field(default_factory=list)
    classes: dict[str, str] = field(default_factory=dict)
    """The name of each module's class."""
    captures: dict[int, Site] = field(default_factory=dict)
    """The lines that captured each graph, by the graph's number."""
    has_own_warm_up: bool = False
    """Whether the run has a command of its own, whose warm-up the other run may lack."""
    is_complete: bool = True
    """False if the log was cut off at its size limit."""
