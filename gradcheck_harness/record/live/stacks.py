"""Lets the worker ask a checked process for its stack, to find out where a run hangs."""

import faulthandler
import os
import signal
from pathlib import Path

STACK_SIGNAL = signal.SIGRTMIN + 7  # Scripts may use SIGUSR1 and SIGUSR2 themselves.


def answer_when_asked(folder: Path) -> None:
    """Make this process write its stack to a file in the folder whenever it gets the signal."""
    stacks = os.open(stack_file(folder, os.getpid()), os.O_WRONLY | os.O_CREAT)
    faulthandler.register(STACK_SIGNAL, stacks, all_threads=False)
    if not faulthandler.is_enabled():
        faulthandler.enable(2, all_threads=False)


def stack_file(folder: Path, pid: int) -> Path:
    """Return the file to which a process of the run in this folder writes its stack."""
    return folder / f"{pid}.stack"
