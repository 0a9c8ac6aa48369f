"""The first place at which a graphed run departs from its reference, as the probes found it."""

from dataclasses import dataclass
from typing import Any, Literal

Phase = Literal["forward", "backward", "recomputation", "update", ""]
"""The part of a step. It is empty for code outside all modules, backward passes and optimizers."""
COMPILED = "compiled code"
"""The name of the operation that stands for a whole region from `torch.compile`."""
ModuleState = Literal["equal", "origin", "affected"]


@dataclass(frozen=True)
class SourceLine:
    """One line of a program, as an answer quotes it."""

    place: str
    """`FILE:LINE`."""
    text: str = ""
    function: str = ""
    caption: str = ""
    """What the line has to do with the failure, unless it is the line to look at first."""


@dataclass(frozen=True)
class ModuleRow:
    """Whether one module's passes gave the same numbers in both runs. None is a pass not made."""

    name: str
    class_name: str
    forward: ModuleState | None
    backward: ModuleState | None


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The first module or operation, in execution order, that differs between the runs."""

    rank: int = 0
    receivers: tuple[int, ...] = ()
    """The ranks whose first difference is in a tensor that came from elsewhere."""
    also_on: tuple[int, ...] = ()
    """The other ranks on which a difference arises by itself."""
    phase: Phase = ""
    module: str = ""
    module_class: str = ""
    call: int = 0
    calls: int = 0
    """How often the step calls the module. `call` says in which of these, counted from 1."""
    is_forward_right: bool = False
    """Whether the origin is in a backward pass whose forward pass gave equal outputs."""
    operation: str = ""
    lines: tuple[SourceLine, ...] = ()
    """The lines to look at, the most important one first."""
    evidence: tuple[str, ...] = ()
    """Sentences that say what differs there."""
    modules: tuple[ModuleRow, ...] = ()
    """The rank's modules, in execution order."""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Origin":
        """Read an origin from a journal."""
        typed: dict[str, Any] = {
            name: tuple(value) for name, value in data.items() if isinstance(value, list)
        }
        typed["lines"] = tuple(SourceLine(**line) for line in data.get("lines", ()))
        typed["modules"] = tuple(ModuleRow(**row) for row in data.get("modules", ()))
        return cls(**data | typed)
