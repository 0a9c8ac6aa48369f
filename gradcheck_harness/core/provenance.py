"""When a run began, and by which command."""

import shlex
import sys
from contextvars import ContextVar
from datetime import datetime, timezone
from pathlib import Path

COMMAND = ContextVar("command", default="")
"""What the user typed, where `sys.argv` is not that."""


def command() -> str:
    program, *arguments = sys.argv or [""]
    return COMMAND.get() or shlex.join([Path(program).name or "python", *arguments])


def now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")
