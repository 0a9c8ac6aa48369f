"""When a run began, and by which command."""

import shlex
import sys
from contextvars import ContextVar
from datetime import datetime, timezone
from pathlib import Path

COMMAND = ContextVar("command", default="")
"""The command that the user typed, for callers whose `sys.argv` does not hold it."""


def command() -> str:
    """Return the command line that started this run."""
    program, *arguments = sys.argv or [""]
    return COMMAND.get() or shlex.join([Path(program).name or "python", *arguments])


def now() -> str:
    """Return the current time in UTC, in ISO 8601 format."""
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
