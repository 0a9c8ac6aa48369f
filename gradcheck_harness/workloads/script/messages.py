"""What the worker and the script's processes tell each other, besides `Step`s."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from ...failure import Failure, Run
from ...judge.recorder import Remarks, Request

ORDER = "order.pickle"

Names = list[tuple[str, tuple[int, ...]]]
"""A rank's parameters and their shapes, in the order in which optimizers first met them."""


class Order(NamedTuple):
    """What every process of one run is to do."""

    run: Run
    request: Request
    emulated: bool
    two_commands: bool
    """Whether the user gave the eager run a command of its own."""
    strict_kernels: bool = True
    """Whether an operation that has no deterministic kernel raises."""
    undone_steps: int = 0
    """The first steps, which are a warm-up that the script takes back."""


class Hello(NamedTuple):
    """A process takes its first optimizer step."""

    pid: int
    rank: int
    world_size: int


class Welcome(NamedTuple):
    """An earlier process of the command may have trained as this rank."""

    next_step: int
    remarks: Remarks
    names: Names
    """As in the first run."""


class Stepping(NamedTuple):
    step: int


class Finished(NamedTuple):
    remarks: Remarks
    names: Names
    at_limit: bool
    """If so, it waits for leave to exit, since the other ranks may still need it."""


class Failed(NamedTuple):
    failure: Failure
    trace: str


class Lacks(NamedTuple):
    """The machine or the graph.py lacks something, so the case is skipped."""

    text: str


def send(channel: Connection, message: object) -> None:
    channel.send_bytes(pickle.dumps(message))  # `send` would put tensors in shared memory


def receive(channel: Connection) -> Any:
    return pickle.loads(channel.recv_bytes())


@contextmanager
def socket_in(folder: Path) -> Iterator[str]:
    """Yield an address that is short enough for a socket, however long the folder's path is."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
