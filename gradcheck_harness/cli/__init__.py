"""The `gradcheck` command. It starts without importing torch or pandas, so `--help` is quick."""

from collections.abc import Sequence
from typing import NoReturn

from ..core.interrupts import termination_as_interrupt

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line and exit. SIGTERM and SIGHUP act like Ctrl-C, which saves reports."""
    try:
        with termination_as_interrupt():
            from .app import run  # Imported here, so that Ctrl-C during the imports is caught too.

            run(arguments)
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
