"""The runs of a program: their processes, their logs, and what they recorded."""

import pickle
import tempfile
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import IO, Any, NoReturn

from ...cases.launch import Launch
from ...errors import Unsupported
from ...judge.exceptions import Raised
from ...judge.recorder import Step
from ...judge.recording import Recording
from ...judge.trial import Progress
from . import messages
from .guardian import Guardian
from .listener import Listener, Wait
from .messages import Names, Order

_TAIL_BYTES = 4000
Running = Generator[Wait, Any, Recording]


@dataclass
class Runs:
    """Those of one case."""

    count: int = 0
    names: dict[int, Names] = field(default_factory=dict)

    def running(
        self,
        become: Callable[[Path], NoReturn],
        order: Order,
        launch: Launch,
        progress: Progress,
        on_step: Callable[[Step], None] = lambda _: None,
    ) -> Running:
        """`become` turns a forked child into the program, given the run's private folder."""

        def start() -> NoReturn:
            listener.close()
            become(folder)

        self.count += 1
        progress(order.run, 0)
        with ExitStack() as stack:
            log = stack.enter_context(_open_log(launch, f"{self.count}-{order.run}"))
            folder = Path(tempfile.mkdtemp(prefix="gradcheck-"))
            (folder / messages.ORDER).write_bytes(pickle.dumps(order))
            listener = Listener(folder, self.names, on_step, partial(progress, order.run))
            stack.enter_context(closing(listener))
            with closing(Guardian(start, log.fileno(), folder)) as guardian:
                failure = yield from listener.listen(guardian, launch.timeout)
            listener.recording.output = _tail(log)
        if failure:
            # After a rank's traceback, its launcher prints a long report of its own.
            trace = listener.traces.get(failure.rank) if listener.world_size > 1 else None
            output = trace or listener.recording.output
            raise Raised(replace(failure, run=order.run), output, listener.world_size)
        return listener.recording


def recordings(*runs: Running) -> Generator[Recording, None, None]:
    """Run them side by side. Yield each one's recording, or raise its failure, in their order."""
    waits: dict[Running, Wait] = {}
    ends: dict[Running, Recording | Exception] = {}

    def resume(run: Running, ready: list[Any] | None) -> None:
        waits.pop(run, None)
        try:
            waits[run] = run.send(ready)
        except StopIteration as stop:
            ends[run] = stop.value
        except (Raised, Unsupported) as failure:
            ends[run] = failure

    with ExitStack() as stack:
        for run in runs:
            resume(stack.enter_context(closing(run)), None)
        for due in runs:
            while due not in ends:
                sources = [source for own, _ in waits.values() for source in own]
                first = min(deadline for _, deadline in waits.values())
                ready, now = wait(sources, max(0.0, first - time.monotonic())), time.monotonic()
                for run, (own, deadline) in list(waits.items()):
                    if (heard := [source for source in own if source in ready]) or now >= deadline:
                        resume(run, heard)
            if isinstance(end := ends[due], Exception):
                raise end
            yield end


def _open_log(launch: Launch, name: str) -> IO[bytes]:
    if launch.logs is None:
        return tempfile.TemporaryFile("a+b")
    launch.logs.mkdir(parents=True, exist_ok=True)
    return (launch.logs / f"{name.replace(' ', '-')}.log").open("a+b")


def _tail(log: IO[bytes]) -> str:
    log.seek(start_at := max(0, log.seek(0, 2) - _TAIL_BYTES))
    text = log.read().decode(errors="replace").partition("\nExtension modules:")[0]
    return text.partition("\n")[2] if start_at else text
