"""The `gradcheck` command. It starts without importing torch or pandas, so `--help` is quick."""

import signal
from collections.abc import Sequence
from typing import NoReturn

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line and exit. SIGTERM is treated like Ctrl-C, so reports are still saved."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from .app import run  # Imported here, so that Ctrl-C during the imports is caught too.

        run(arguments)
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
    finally:
        signal.signal(signal.SIGTERM, previous)
