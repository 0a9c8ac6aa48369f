"""Stopping a run on a signal, in such a way that its reports are saved and its files removed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


def _interrupt_once(number: int, _frame: object) -> NoReturn:
    """Raise `KeyboardInterrupt`, and ignore this signal from now on.

    When a terminal closes, both the shell and the kernel send SIGHUP. The second one would
    otherwise interrupt the clean-up that the first has started.
    """
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


_HANDLERS = {signal.SIGTERM: signal.default_int_handler, signal.SIGHUP: _interrupt_once}


@contextmanager
def termination_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C until the block ends.

    A signal that is already handled or ignored, as SIGHUP is under `nohup`, is left as it is.
    """
    numbers = [n for n in _HANDLERS if _is_main_thread() and signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, _HANDLERS[number])
    try:
        yield
    finally:
        for number in numbers:
            if signal.getsignal(number) is _HANDLERS[number]:
                signal.signal(number, signal.SIG_DFL)


@contextmanager
def uninterrupted(discard: bool = False) -> Iterator[None]:
    """Delay Ctrl-C, SIGTERM and SIGHUP until the block ends, or drop them if `discard` is set.

    This keeps files from being left half written.
    """
    held: list[int] = []
    numbers = (signal.SIGINT, *_HANDLERS) if _is_main_thread() else ()
    before = {n: signal.signal(n, lambda number, _: held.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
    if not discard:
        for arrived in held:
            signal.raise_signal(arrived)


def _is_main_thread() -> bool:
    """Return whether this is the main thread, the only one in which Python can set a handler."""
    return threading.current_thread() is threading.main_thread()
