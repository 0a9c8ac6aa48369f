"""The socket between the worker and the checked program's processes. Imports no torch."""

import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, NamedTuple

ORDER = "order.pickle"
"""The file with a run's instructions. The worker writes it just before it starts to listen."""


class Secrets(NamedTuple):
    """A process's secrets, which the worker must know before the process can print them."""

    values: set[str]


class NoProgram(NamedTuple):
    """A report that Python was told to read its program from standard input, which is empty."""


class TorchLoaded(NamedTuple):
    """A report that a process has imported torch. A run with a head start waits for the answer."""


def send(channel: Connection, message: object) -> None:
    """Pickle a message and send it."""
    channel.send_bytes(pickle.dumps(message))  # `send` would move tensors to shared memory.


def receive(channel: Connection) -> Any:
    """Wait for the next message, and return it."""
    return pickle.loads(channel.recv_bytes())


def connect(folder: Path) -> Connection:
    """Return a new connection to the worker that listens in this folder."""
    with socket_in(folder) as address:
        return Client(address)


def tell(folder: Path, message: object, may_queue: bool = False) -> Any:
    """Send one message on a connection of its own, and return the worker's answer.

    The answer is None if the run is over. With `may_queue`, it is also None if the worker is not
    listening yet. The worker then reads the message before it does anything else with the run.
    """
    with suppress(OSError, EOFError), connect(folder) as channel:
        send(channel, message)
        if not may_queue or (folder / ORDER).exists():
            return receive(channel)
    return None


@contextmanager
def socket_in(folder: Path) -> Iterator[str]:
    """Yield an address that is short enough for a socket, however long the folder's path is."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/socket"
    finally:
        os.close(descriptor)
