"""One run of a program: its processes, its log, and what it recorded."""

import pickle
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO, NoReturn

from ...cases.launch import Launch
from ...judge.exceptions import Raised
from ...judge.recorder import Step
from ...judge.recording import Recording
from ...judge.trial import Progress
from . import messages
from .guardian import Guardian
from .listener import Listener
from .messages import Names, Order

_TAIL_BYTES = 4000


@dataclass
class Runs:
    """Those of one case."""

    count: int = 0
    names: dict[int, Names] = field(default_factory=dict)

    def record(
        self,
        become: Callable[[Path], NoReturn],
        order: Order,
        launch: Launch,
        progress: Progress,
        on_step: Callable[[Step], None] = lambda _: None,
    ) -> Recording:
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
                failure = listener.listen(guardian, launch.timeout)
            listener.recording.output = _tail(log)
        if failure:
            # After a rank's traceback, its launcher prints a long report of its own.
            trace = listener.traces.get(failure.rank) if listener.world_size > 1 else None
            output = trace or listener.recording.output
            raise Raised(replace(failure, run=order.run), output, listener.world_size)
        return listener.recording


def _open_log(launch: Launch, name: str) -> IO[bytes]:
    if launch.logs is None:
        return tempfile.TemporaryFile("a+b")
    launch.logs.mkdir(parents=True, exist_ok=True)
    return (launch.logs / f"{name.replace(' ', '-')}.log").open("a+b")


def _tail(log: IO[bytes]) -> str:
    log.seek(start_at := max(0, log.seek(0, 2) - _TAIL_BYTES))
    text = log.read().decode(errors="replace").partition("\nExtension modules:")[0]
    return text.partition("\n")[2] if start_at else text
