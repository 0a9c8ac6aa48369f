"""What the interpreter is given with a script, and what it notes while it follows the script."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from ..unknown import Unknown


class ScriptInput(NamedTuple):
    """What the user gives a script."""

    environment: Mapping[str, str]
    arguments: Sequence[str] = ()
    stand_ins: Mapping[str, str] = MappingProxyType({})
    """The variables given after `--`. Each also replaces an unknown value assigned to its name."""


class ProgramCall(NamedTuple):
    """A program that the script would run, with its words expanded."""

    place: str
    words: list[str]
    start: int
    """The index of Megatron's first argument, or 0 if this is another program."""
    environment: dict[str, str]
    """The variables that the script exports to Megatron."""
    launchers: list[list[str]]
    """The commands that started the enclosing shells, such as `srun` in `srun bash run.sh`."""
    condition: Unknown | None
    """The innermost undecided condition around the command."""


@dataclass
class ScriptNotes:
    """What the interpreter has learned about a script and the scripts that it calls."""

    calls: list[ProgramCall] = field(default_factory=list)
    unset: dict[str, Unknown] = field(default_factory=dict)
    """The unset variables and missing arguments that a decision depended on, the latest last."""
    unread: dict[str, Unknown] = field(default_factory=dict)
    """The code that runs in the script's own shell but could not be read."""
    dead_ends: list[str] = field(default_factory=list)
    """The error message for each script that could not be followed to its end."""
    exits: list[str] = field(default_factory=list)
    """The error message for each exit, in case that the script has started no job by then."""
