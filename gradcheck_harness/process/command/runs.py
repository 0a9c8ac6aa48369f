"""The runs of a program: their processes, file protection and output, and what they recorded."""

import pickle
import re
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ...core.errors import Unsupported, no_space
from ...core.failure import Unusable
from ...judge.trainer import Assignment
from ...record.exceptions import Raised
from ...record.live.channel import ORDER
from ...record.live.messages import Inventory, Order
from ...record.recorder import Step
from ...record.recording import Recording
from ..protection import Method, Writes
from ..protection.caches import shared_caches
from .listener import Listener, Patience, Wait
from .methods import works
from .started import Become, HeadStart, StartedRun

Running = Generator[Wait, Any, Recording]
_MOST_WRITES = 500
_SMALL_SHARE = 0.1  # Two runs that each take no more of the memory may train side by side.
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
    may_overlap: bool = True
    """False once a run has shown that it cannot start while another one is training."""
    needs_the_machine: bool = False
    """Whether a run had several ranks, a network socket, or much of the memory."""
    _waiting: HeadStart | None = None

    def start(self, become: Become, environment: Mapping[str, str]) -> StartedRun:
        """Start a run's processes."""
        caches = None
        if self.method not in (None, "none"):
            caches = shared_caches(environment) | self.also_shared
        return StartedRun(become, self.method or "none", caches)

    def hold(self, head_start: HeadStart | None) -> None:
        """Keep a run that has a head start until `running` needs it, and end any earlier one."""
        earlier, self._waiting = self._waiting, head_start
        if earlier:
            earlier.run.close()

    def running(
        self,
        become: Become,
        order: Order,
        assignment: Assignment,
        on_step: Callable[[Step], None] = lambda _: None,
        on_torch_loaded: Callable[[], None] = lambda: None,
        patience: Patience | None = None,
    ) -> Running:
        """Start a run, or continue one that is held. Return its recording once it has ended.

        Without `patience`, each step may take as long as the launch's time-out.
        """
        method, patience = self.method, patience or (lambda _: assignment.launch.timeout)
        try:
            return (
                yield from self._running(
                    become, order, assignment, on_step, on_torch_loaded, patience
                )
            )
        except Raised as raised:
            is_refused = _REFUSED_BY_OVERLAY.search(f"{raised.failure} {raised.trace}")
            if method != "overlay" or not is_refused or not works("redirect"):
                raise
        self.method = "redirect"
        raise Retry

    def _take(self, become: Become) -> HeadStart | None:
        """Return the run that is held, if it is the wanted one. Otherwise end it."""
        held = self._waiting
        if held and (held.become, held.method) == (become, self.method):
            has_ended = held.run.guardian.channel.poll()
            self.may_overlap &= not (held.overlaps and has_ended)
            if self.may_overlap or not held.overlaps:
                self._waiting = None
                return held
        self.hold(None)
        return None

    def _running(
        self,
        become: Become,
        order: Order,
        assignment: Assignment,
        on_step: Callable[[Step], None],
        on_torch_loaded: Callable[[], None],
        patience: Patience,
    ) -> Running:
        launch, on_stepping = assignment.launch, partial(assignment.progress, order.run)
        self.count += 1
        on_stepping(0)
        name = f"{self.count}-{order.run.name.replace(' ', '-')}.log"
        held = self._take(become)
        with closing(held.run if held else self.start(become, launch.environment)) as run:
            if launch.logs:
                run.output.keep_in(Path(launch.logs, name))
            (run.folder / ORDER).write_bytes(pickle.dumps(order))
            listener = Listener(run, self.inventories, on_step, on_stepping, on_torch_loaded)
            with ExitStack() as stack:
                stack.enter_context(closing(listener))
                stack.callback(lambda: self._add_writes(run.guardian.writes))
                stack.enter_context(closing(run.guardian))
                failure = yield from listener.listen(patience)
                # Check for a full disk now: torch.save and others do not report it, and the space
                # is freed when the run ends.
                if failure and shutil.disk_usage(run.folder).free < _LEAST_ROOM:
                    failure = Unusable(message=no_space())
            listener.recording.output = run.output.tail()
        if held and held.overlaps and not listener.has_loaded_torch:
            self.may_overlap = False  # It may have needed a port or a lock that the other run had.
            raise Retry
        if failure:
            # After a rank's traceback, its launcher prints a long report of its own.
            trace = listener.traces.get(failure.rank) if listener.world_size > 1 else None
            shown = trace or listener.recording.output
            raise Raised(
                replace(failure, run=failure.run or order.run.name), shown, listener.world_size
            )
        shares = [listener.share_of_memory, *(r.share_of_gpu for r in listener.recording.remarks)]
        is_large = max(shares) > _SMALL_SHARE or listener.world_size > 1
        self.needs_the_machine |= is_large or listener.has_network_socket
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
