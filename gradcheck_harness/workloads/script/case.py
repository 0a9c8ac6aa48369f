"""The case of a script: the user's own command."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.axis import axis, never, refined
from ...core.case import Case
from ...core.errors import UsageError
from ...core.values import Kind


def _command(text: str, _: Path) -> str:
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a command. Write one such as `python train.py`.")
    return text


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

    def settings(self) -> dict[str, Any]:
        return super(ScriptCase, self).settings() | {"steps": self.steps or None}
