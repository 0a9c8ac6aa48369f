"""Emulated streams, which check that a graph.py orders its work after its caller's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from .errors import Refused


class Caller:
    """The state of the stream from which `make_graphed_callables` was called."""

    is_busy = False
    """True from the call of graph.py's function until its first wait of any kind."""


@contextmanager
def side_stream() -> Iterator[None]:
    """Run a block on a side stream, and raise if it never waited for the caller's work."""
    yield
    if Caller.is_busy:
        raise Refused("the warm-up runs on a stream that has not waited for the caller's work")


class Stream:
    """A stream that the caller supplies for replays.

    Its work runs only when something waits for it, which is the latest that a GPU could run it.
    """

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
        """Note that this stream has waited for the graph's inputs."""
        self.has_waited = True

    def synchronize(self) -> None:
        """Run the pending work."""
        while self.pending:
            self.pending.pop(0)()


class Event:
    """An event that the caller supplies, and that each graph records as its last operation."""

    def record(self) -> None:
        """Do nothing, since the event always stands at the end of the latest stream's work."""

    def synchronize(self) -> None:
        """Run the pending work of the stream that was used last."""
        if Stream.latest:
            Stream.latest.synchronize()


def launch(work: Callable[[], None]) -> None:
    """Run the work now, or queue it if a caller's stream is current."""
    if not (stream := Stream.current):
        work()
    elif stream.has_waited:
        stream.pending.append(work)
    else:
        raise Refused("a graph replays on a stream that has not waited for the graph's inputs")
