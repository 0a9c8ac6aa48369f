"""The case of a script: the user's own command."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core.axis import axis, never, refined
from ...core.case import Case
from ...core.errors import UsageError
from ...core.reference import Run
from ...core.values import Kind

GRAPHS_OFF = Run("graphs-off", is_repeat=True)
"""The graphed command with its graphs turned off, although the user gave an eager command."""


def _command(text: str, _: Path) -> str:
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a command. Write one such as `python train.py`.")
    return text


def plain_words(command: str) -> list[str] | None:
    """Return the words of a command, or None if it uses shell syntax such as `&&` or `$NAME`."""
    try:
        words = shlex.split(command)
    except ValueError:
        return None
    return words if shlex.join(words) == command else None


COMMAND = Kind(_command, separator=None, holds_secrets=True)


@dataclass(frozen=True, slots=True)
class ScriptCase(Case):
    """A command that trains with graphs."""

    steps: int = refined(Case.axes()["steps"], default=0)
    """0 lets the script run to its end."""
    command: str = axis(
        "",
        COMMAND,
        "feature",
        "A shell command that trains with graphs",
        details="It is checked as by [`gradcheck run`](scripts.md). Giving it also sets `workload`",
        ownership="required",
        shrinks=never,
    )
    eager_command: str = axis(
        "",
        COMMAND,
        "feature",
        "A shell command for the same training without graphs. By default, that run is "
        "derived from `command`",
        shrinks=never,
    )

    def without_graphs(self) -> "ScriptCase":
        """Return the case with the command that its eager run starts."""
        return replace(self, command=self.eager_command or self.command)

    def settings(self) -> dict[str, Any]:
        return super(ScriptCase, self).settings() | {"steps": self.steps or None}
