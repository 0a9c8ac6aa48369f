"""The runs of a program: their processes, file protection and output, and what they recorded."""

import pickle
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn

from ...core.errors import Unsupported, no_space
from ...core.failure import Unusable
from ...judge.trainer import Assignment
from ...record.exceptions import Raised
from ...record.live import messages
from ...record.live.messages import Inventory, Order
from ...record.recorder import Step
from ...record.recording import Recording
from ..protection import Method, Writes
from ..protection.caches import shared_caches
from ..protection.shield import Shield
from .guardian import Guardian
from .listener import Listener, Wait
from .methods import works
from .output import Output

Running = Generator[Wait, Any, Recording]
Caches = dict[str, str] | None
"""The folders that stay writable, by their variables. It is None if files are not protected."""
Become = Callable[[Path, Caches], NoReturn]
"""Turns a forked child into the program, given the run's private folder."""
_MOST_WRITES = 500
_LEAST_ROOM = 1 << 16  # bytes
_SCRATCH_FOLDER = re.compile(r"pymp-\w+|torchelastic_\w+|tmp\w{8}")
# An overlay refuses some things that the real file system allows, such as renaming a folder or
# writing to a file of another group. Where no overlay can be mounted, files are read-only.
_REFUSED_BY_OVERLAY = re.compile(
    "Invalid cross-device link|Value too large for defined data type|Read-only file system|"
    "Permission denied|Operation not permitted|Device or resource busy|levels of symbolic links"
)


class Retry(Exception):
    """The run must start over, because it has shown that it needs other settings."""


@dataclass
class Runs:
    """The runs of one case, and the state that they share."""

    method: Method | None = None
    """How files are protected. None if the program is our own, and writes no files."""
    also_shared: dict[str, str] = field(default_factory=dict)
    """Folders that stay writable besides the usual caches."""
    count: int = 0
    inventories: dict[tuple[int, int], Inventory] = field(default_factory=dict)
    writes: Writes = field(default_factory=dict)

    def running(
        self,
        become: Become,
        order: Order,
        assignment: Assignment,
        on_step: Callable[[Step], None] = lambda _: None,
    ) -> Running:
        """Start a run, and return its recording once it has ended."""
        method = self.method
        try:
            return (yield from self._running(become, order, assignment, on_step))
        except Raised as raised:
            is_refused = _REFUSED_BY_OVERLAY.search(f"{raised.failure} {raised.trace}")
            if method != "overlay" or not is_refused or not works("redirect"):
                raise
        self.method = "redirect"
        raise Retry

    def _running(
        self,
        become: Become,
        order: Order,
        assignment: Assignment,
        on_step: Callable[[Step], None],
    ) -> Running:
        def start() -> NoReturn:
            listener.close()
            become(folder, caches)

        launch, progress = assignment.launch, assignment.progress
        self.count += 1
        progress(order.run, 0)
        caches = None
        if self.method not in (None, "none"):
            caches = shared_caches(launch.environment) | self.also_shared
        name = f"{self.count}-{order.run.name.replace(' ', '-')}.log"
        with ExitStack() as stack:
            output = stack.enter_context(closing(Output(launch.logs and launch.logs / name)))
            folder = Path(tempfile.mkdtemp(prefix="gradcheck-")).resolve()
            stack.callback(shutil.rmtree, folder, ignore_errors=True)  # if no guardian starts
            (folder / messages.ORDER).write_bytes(pickle.dumps(order))
            listener = Listener(
                folder, self.inventories, on_step, partial(progress, order.run), output.store
            )
            stack.enter_context(closing(listener))
            shield = Shield(self.method or "none", folder, list((caches or {}).values()))
            guardian = Guardian(start, output.fileno(), shield)
            stack.callback(lambda: self._add_writes(guardian.writes))
            with closing(guardian):
                failure = yield from listener.listen(guardian, launch.timeout)
                # Check for a full disk now: torch.save and others do not report it, and the space
                # is freed when the run ends.
                if failure and shutil.disk_usage(folder).free < _LEAST_ROOM:
                    failure = Unusable(message=no_space())
            listener.recording.output = output.tail()
        if failure:
            # After a rank's traceback, its launcher prints a long report of its own.
            trace = listener.traces.get(failure.rank) if listener.world_size > 1 else None
            shown = trace or listener.recording.output
            raise Raised(
                replace(failure, run=failure.run or order.run.name), shown, listener.world_size
            )
        return listener.recording

    def _add_writes(self, writes: Writes) -> None:
        """Keep the writes that a user would want to know of, those in the working folder first."""
        counts = Counter(self.writes.values())
        working = Path.cwd()
        for path in sorted(map(Path, writes), key=lambda p: (not p.is_relative_to(working), p)):
            outcome, is_near = writes[str(path)], path.is_relative_to(working)
            is_scratch = outcome == "created" and not is_near and _is_scratch(path)
            shown = str(path.relative_to(working) if is_near else path)
            if not is_scratch and "__pycache__" not in path.parts and shown not in self.writes:
                counts[outcome] += 1
                if counts[outcome] <= _MOST_WRITES:
                    self.writes[shown] = outcome


def _is_scratch(path: Path) -> bool:
    """Return whether a path is one of those that Python and torch make for their own use."""
    temporary = Path(tempfile.gettempdir()), Path("/dev/shm")
    folders = (folder for folder in path.parents if folder.parent in temporary)
    return path.parent in temporary or any(_SCRATCH_FOLDER.fullmatch(f.name) for f in folders)


def recordings(*runs: Running) -> Generator[Recording, None, None]:
    """Advance the runs concurrently. In order, yield each one's recording or raise its failure."""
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
