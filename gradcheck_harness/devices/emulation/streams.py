"""The order of work between a graph.py and its caller."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from .errors import Refused


class Caller:
    is_busy = False
    """True from the call of graph.py's function until its first wait of any kind."""


@contextmanager
def side_stream() -> Iterator[None]:
    yield
    if Caller.is_busy:
        raise Refused("the warm-up runs on a stream that has not waited for the caller's work")


class Stream:
    """The caller's, for replays. Its work runs as late as a GPU's might: once it is waited for."""

    current: ClassVar["Stream | None"] = None
    latest: ClassVar["Stream | None"] = None

    def __init__(self) -> None:
        self.has_waited = False
        self.pending: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        Stream.current = Stream.latest = self

    def __exit__(self, *_: object) -> None:
        Stream.current, self.has_waited = None, False

    def wait_stream(self, _: object) -> None:
        self.has_waited = True

    def synchronize(self) -> None:
        while self.pending:
            self.pending.pop(0)()


class Event:
    """One that each graph records last."""

    def record(self) -> None: ...

    def synchronize(self) -> None:
        if Stream.latest:
            Stream.latest.synchronize()


def launch(work: Callable[[], None]) -> None:
    if not (stream := Stream.current):
        work()
    elif stream.has_waited:
        stream.pending.append(work)
    else:
        raise Refused("a graph replays on a stream that has not waited for the graph's inputs")


def wait_for(other: object) -> None:
    if isinstance(other, Stream | Event):
        other.synchronize()
