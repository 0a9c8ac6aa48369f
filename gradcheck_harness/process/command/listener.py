"""Gathering what the processes of one run record, and seeing how that run ends."""

import math
import re
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

import psutil

from ...core.errors import Unsupported
from ...core.failure import Crash, Exceptional, Failure, TimeOut, Unusable
from ...core.gaps import Gap
from ...core.redaction import remember
from ...core.wording import some_of
from ...record.live.channel import NoProgram, Secrets, TorchLoaded, receive, send
from ...record.live.messages import (
    Failed,
    Finished,
    FirstInventory,
    Hello,
    Inventory,
    Lacks,
    Stepping,
    Welcome,
)
from ...record.recorder import Step
from ...record.recording import Recording
from ...record.remarks import Remarks
from .guardian import Guardian
from .hangs import culprit
from .started import StartedRun
from .wording import NO_PROGRAM

_GRACE_SECONDS = 5.0  # for other ranks to follow the first, and for a script to tidy up
_SECONDS_BETWEEN_STORES = 1.0
_FOLLOWS_ANOTHER = re.compile(r"ChildFailedError|Dist\w*Error|gloo|NCCL|SignalException")
Wait = tuple[list[Any], float]
"""The connections to wait for, and a deadline.

The reply lists those that are ready, and is empty if the deadline passed.
"""
Patience = Callable[[int], float]
"""Takes the number of steps so far, and returns how many seconds the next one may take."""


@dataclass
class _Rank:
    pid: int = 0
    steps: int = 0
    first_step: int = 1
    """The first step of the process that now trains as this rank."""
    remarks: Remarks = field(default_factory=Remarks)
    training: bool = False
    at_limit: bool = False


class Listener:
    """Receives the messages of one run's processes, and builds the run's recording.

    The first run of a case fills `inventories`, by rank and first step, and later runs read them.
    """

    def __init__(
        self,
        run: StartedRun,
        inventories: dict[tuple[int, int], Inventory],
        on_step: Callable[[Step], None],
        on_stepping: Callable[[int], None],
        on_torch_loaded: Callable[[], None],
    ) -> None:
        self._run, self._server, self._inventories = run, run.socket, inventories
        self._on_step, self._on_stepping = on_step, on_stepping
        self._on_torch_loaded = on_torch_loaded
        self.has_loaded_torch = self.has_network_socket = False
        self.share_of_memory = 0.0
        """The fraction of the host's memory that the processes held as the first rank began."""
        self._of_other_processes: list[Remarks] = []
        self._next_store = 0.0
        self.recording = Recording()
        self.world_size = 1
        self.traces: dict[int, str] = {}
        """The first traceback of each rank."""
        self._channels: dict[Connection, int | None] = {}
        self._ranks: dict[int, _Rank] = {}
        self._failures: list[Failure] = []
        self._step, self._heard, self._end = 0, time.monotonic(), math.inf

    def close(self) -> None:
        """Close all connections."""
        for channel in self._channels:
            channel.close()

    def listen(self, patience: Patience) -> Generator[Wait, Any, Failure | None]:
        """Receive messages until the command ends or must be stopped. Return the failure, if any.

        This generator yields a `Wait` whenever it would block, so that several runs can share a
        thread.
        """
        code: int | None = None
        guardian = self._run.guardian
        while True:
            timeout = patience(self._step)
            ranks = self._ranks.values()
            training = any(rank.training for rank in ranks)
            at_limit = not training and any(rank.at_limit for rank in ranks)
            deadline = min(self._end, self._heard + (_GRACE_SECONDS if at_limit else timeout))
            over = not training and (
                len(ranks) >= self.world_size if at_limit else code is not None
            )
            sources = [self._server, *self._channels, *([guardian.channel] if code is None else [])]
            ready = yield sources, 0 if over else min(deadline, self._next_store)
            if not ready and (over or time.monotonic() >= deadline):
                break
            # Output is stored only when no message waits, since a message may name a secret in it.
            if not ready and time.monotonic() >= self._next_store:
                self._next_store = time.monotonic() + _SECONDS_BETWEEN_STORES
                self._run.output.store()
            for source in ready:
                if source is self._server:
                    self._channels[Connection(self._server.accept()[0].detach())] = None
                elif source is guardian.channel:
                    code = guardian.channel.recv()
                elif isinstance(source, Connection):
                    self._read(source)
        self._gather_remarks()
        if self._end < math.inf or (code and not at_limit):
            return self._first_failure(code)
        if at_limit:
            self._release(guardian)
        elif not over:
            return self._hang(guardian, timeout)
        # A wrapper may hide the exit code of a script that never got as far as a step.
        return self._first_failure(code) if self._failures and not self._ranks else None

    def _read(self, channel: Connection) -> None:
        number = self._channels[channel]
        try:
            message = receive(channel)
        except (EOFError, OSError):
            del self._channels[channel]
            channel.close()
            if number is not None:
                self._fail(Crash(rank=number), number)
            return
        if isinstance(message, Hello):
            self._welcome(channel, message)
        elif isinstance(message, Secrets | NoProgram | FirstInventory | Remarks):
            with suppress(OSError):
                send(channel, self._answer(message))
        elif isinstance(message, TorchLoaded):
            with suppress(OSError):
                send(channel, None)
            if not self.has_loaded_torch:
                self.has_loaded_torch = True
                self._on_torch_loaded()
        elif isinstance(message, Failed):
            self._channels[channel] = None
            if not _FOLLOWS_ANOTHER.search(getattr(message.failure, "exception", "")):
                self.traces.setdefault(message.failure.rank, message.trace)
            self._fail(message.failure, number)
        elif isinstance(message, Lacks):
            raise Unsupported(message.text)
        elif isinstance(message, Stepping):
            self._heard = time.monotonic()
            self._step = max(self._step, message.step)
            self._on_stepping(self._step)
        elif isinstance(message, Finished) and number is not None:
            rank, self._channels[channel] = self._ranks[number], None
            rank.training, rank.at_limit, rank.remarks = False, message.at_limit, message.remarks
            self._inventories.setdefault((number, rank.first_step), message.inventory)
            self._heard = time.monotonic()
        else:
            step, packed = message
            self._ranks[step.rank].steps = step.number
            self.recording.receive(step := step._replace(whole=packed and packed.tensors))
            self._on_step(step)

    def _answer(self, message: Secrets | NoProgram | FirstInventory | Remarks) -> object:
        """Handle the message of a process that need not be a rank."""
        if isinstance(message, FirstInventory):
            return self._inventory_of(message.rank)
        if isinstance(message, Secrets):
            remember(message.values)
        elif isinstance(message, NoProgram):
            self._failures.append(Unusable(message=NO_PROGRAM))
        else:
            self._of_other_processes.append(message)
        return None

    def _inventory_of(self, rank: int) -> Inventory | None:
        return self._inventories.get((rank, self._ranks.get(rank, _Rank()).steps + 1))

    def _welcome(self, channel: Connection, hello: Hello) -> None:
        rank = self._ranks.setdefault(hello.rank, _Rank())
        if rank.training:
            self._fail(
                Unusable(
                    message=f"Two processes train at once as rank {hello.rank}, so their steps "
                    "cannot be told apart. Check one at a time, or give each a RANK of its own."
                ),
                hello.rank,
            )
            return
        if not rank.steps and hello.world_size == 1:
            self._note_resources()
        self._channels[channel] = hello.rank
        self.world_size = max(self.world_size, hello.world_size)
        rank.pid, rank.training, rank.first_step = hello.pid, True, rank.steps + 1
        with suppress(OSError):  # its death shows at the next read
            send(channel, Welcome(rank.first_step, rank.remarks, self._inventory_of(hello.rank)))

    def _note_resources(self) -> None:
        for process in self._run.guardian.processes():
            with suppress(psutil.Error):
                self.share_of_memory += process.memory_percent() / 100
                self.has_network_socket |= bool(process.net_connections())

    def _fail(self, failure: Failure, rank: int | None) -> None:
        """Note a failure. A rank's failure ends the run, but a helper process's may be harmless."""
        self._failures.append(failure)
        self.world_size = max(self.world_size, failure.rank + 1)
        if rank is not None or isinstance(failure, Unusable):
            self._end = min(self._end, time.monotonic() + _GRACE_SECONDS)
        if rank is not None:
            self._ranks[rank].training = False

    def _gather_remarks(self) -> None:
        ranks = range(max(len(self.recording.remarks), 1 + max(self._ranks, default=0)))
        self.recording.remarks = [self._ranks.get(number, _Rank()).remarks for number in ranks]
        first = self.recording.remarks[0]
        for remarks in self._of_other_processes:
            first.gaps += remarks.gaps
            first.optimizer_unused |= remarks.optimizer_unused
        if silent := [str(n) for n in range(self.world_size) if n not in self._ranks]:
            first.gaps.append(
                Gap(
                    "unrecorded process",
                    f"Of {self.world_size} ranks, these took no step on this machine, and were not "
                    f"compared: {some_of(silent)}.",
                )
            )

    def _first_failure(self, code: int | None) -> Failure:
        """Return the failure that caused the others.

        When one rank fails, its peers fail because they lost it, and they may report that sooner.
        """
        own = [f for f in self._failures if not _follows_another(f)]
        failure = (own or self._failures or [Crash()])[0]
        if not isinstance(failure, Crash) or not code or (self._failures and self.world_size > 1):
            return failure
        return Crash(rank=failure.rank, exit_code=128 - code if 128 < code < 160 else code)

    def _release(self, guardian: Guardian) -> None:
        """Let the ranks run their `finally` blocks and exit handlers."""
        pids = {rank.pid for rank in self._ranks.values() if rank.at_limit}
        guardian.suspend_launchers(pids)
        waiting = [process for process in guardian.processes() if process.pid in pids]
        for channel in self._channels:
            with suppress(OSError):
                channel.send_bytes(b"")
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(map(_is_alive, waiting)) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _hang(self, guardian: Guardian, timeout: float) -> Failure:
        numbers = {rank.pid: number for number, rank in self._ranks.items()}
        found = culprit(self._run.folder, guardian.processes(), numbers)
        return TimeOut(
            rank=found.rank, place=str(found.place), seconds=timeout, steps_taken=self._step
        )


def _follows_another(failure: Failure) -> bool:
    """Return whether a rank raised only because it lost a peer."""
    text = failure.exception + failure.message if isinstance(failure, Exceptional) else ""
    return _FOLLOWS_ANOTHER.search(text) is not None


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
