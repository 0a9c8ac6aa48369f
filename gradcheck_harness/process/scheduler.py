"""Hands cases to worker processes, and replaces the workers that crash, hang or grow old."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from typing import Any

from ..core.case import Case
from ..core.errors import UsageError
from ..core.ids import case_id
from ..core.limits import DEFAULT_TIMEOUT
from ..core.results import CaseResult
from ..core.workload import failed, workload_of
from ..devices import machine
from ..sources.runtimes import Runtime
from .confirm import Confirmer, Outcome
from .messages import Reply, Stepped, WorkerTask
from .processes import Spares, Worker

_CUDA_START_SECONDS = 30  # on top of the time-out, for a worker's first case
_ROLL_CALL_SECONDS = 1.0
_CASES_PER_WORKER = 500  # then it is replaced, so that no leak in the code under test adds up


@dataclass
class _Slot:
    gpu: machine.Gpu | None
    worker: Worker | None = None
    queue: deque[Case] = field(default_factory=deque)
    running: Case | None = None
    deadline: float = 0.0


class Scheduler:
    """Keeps a fixed number of workers busy. It has none until `place` is called."""

    def __init__(
        self,
        timeout: float,
        fork: Callable[[machine.Gpu | None, Runtime], Worker],
        check_task: Callable[[Case], WorkerTask],
    ) -> None:
        """`fork` starts a worker, and `check_task` returns the task that checks a case."""
        self._timeout, self._fork, self._check_task = timeout, fork, check_task
        self.on_step: Callable[[Case, Stepped], None] = lambda case, stepped: None
        self.on_lines: Callable[[Case, frozenset[tuple[str, int]]], None] = lambda case, lines: None
        """Called with the watched lines that a case has run, if the case has a verdict."""
        self._orphaned: set[Case] = set()
        self._next_roll_call = 0.0
        self._stopped: list[Worker] = []
        self.place([], {})

    def place(self, gpus: Sequence[machine.Gpu | None], room: Mapping[machine.Gpu, int]) -> None:
        """Set the GPU of each worker, and the most spares on each GPU. No worker may be running."""
        self._slots = [_Slot(gpu) for gpu in gpus]
        self._spares = Spares(room, self._fork, self._stop)

    def close(self) -> None:
        """Stop all workers."""
        for slot in self._slots:
            self._retire(slot)
        for spare in self._spares.drain():
            self._stop(spare)
        self._reap()

    @property
    def jobs(self) -> int:
        """The number of workers."""
        return len(self._slots)

    def run(self, work: Iterable[Sequence[Case]], confirm: bool) -> Generator[Outcome, None, None]:
        """Yield each case's result as it becomes final. A batch stays with one worker."""
        pending, confirmer = iter(work), Confirmer()
        need_fresh: deque[Case] = deque()
        final: list[Outcome] = []
        try:
            while True:
                for slot in self._slots:
                    if slot.running is None:
                        self._feed(slot, pending, need_fresh)
                yield from final  # after feeding, so that no worker waits for the consumer
                if all(slot.running is None for slot in self._slots):
                    return
                final = []
                for case, result, fresh in self._collect():
                    trusted = fresh or not confirm or not workload_of(case).trains_in_worker
                    done, again = confirmer.review(case, result, trusted)
                    final += done
                    need_fresh += again
        finally:
            for slot in self._slots:
                slot.queue.clear()
                if slot.running is not None:
                    self._retire(slot)

    def ask(self, task: WorkerTask, purpose: str) -> Any:
        """Run a task in a new worker and return its answer. `purpose` is for the error message."""
        worker = self._fork(self._slots[0].gpu, task.runtime)
        worker.send(task)
        deadline = time.monotonic() + max(self._timeout, DEFAULT_TIMEOUT)
        while not worker.channel.poll(_ROLL_CALL_SECONDS) and not worker.server.ended(worker.pid):
            if time.monotonic() > deadline:
                break
        reply = self._receive(worker, timed_out=time.monotonic() > deadline)
        if isinstance(reply, CaseResult):
            raise UsageError(f"cannot {purpose}. {reply.reason}")
        self._stop(worker)
        assert isinstance(reply, Reply)
        if isinstance(reply.value, UsageError):
            raise reply.value
        return reply.value

    def _feed(
        self, slot: _Slot, pending: Iterator[Sequence[Case]], need_fresh: deque[Case]
    ) -> None:
        """Start the next case on an idle slot, if there is a case and room for it."""
        if need_fresh:
            self._retire(slot)
            slot.queue.appendleft(need_fresh.popleft())
        if not slot.queue:
            slot.queue.extend(next(pending, ()))
        if not slot.queue:
            # Take work from the longest queue: an idle core costs more than a shared reference run
            # saves.
            donor = max((other.queue for other in self._slots), key=len)
            slot.queue.extend(donor.pop() for _ in range((len(donor) + 1) // 2))
        if not slot.queue or not self._has_room_for(slot.queue[0]):
            return
        task = self._check_task(slot.queue.popleft())
        warm_up = task._replace(action="warm up", extra=None)
        if slot.worker and slot.worker.server.runtime != warm_up.runtime:
            self._retire(slot)
        worker = slot.worker or self._spares.take(slot.gpu, warm_up)
        self._start(slot, worker, task)
        # Start no spare while a worker is starting, since the driver creates contexts one at a
        # time.
        if not any(s.running and s.worker and s.worker.tasks_sent == 1 for s in self._slots):
            self._spares.refill(slot.gpu, warm_up)

    def _has_room_for(self, case: Case) -> bool:
        """Return whether the case fits now.

        Each of its ranks needs one worker's core and memory.
        """
        busy = sum(slot.running.processes for slot in self._slots if slot.running)
        return not busy or busy + case.processes <= self.jobs

    def _start(self, slot: _Slot, worker: Worker | None, task: WorkerTask) -> None:
        slot.worker = worker or self._fork(slot.gpu, task.runtime)
        start = _CUDA_START_SECONDS if slot.gpu and not slot.worker.tasks_sent else 0
        seconds = self._timeout + start if workload_of(task.case).trains_in_worker else math.inf
        slot.running, slot.deadline = task.case, time.monotonic() + seconds
        slot.worker.send(task)

    def _collect(self) -> Iterator[tuple[Case, CaseResult, bool]]:
        """Wait for answers or time-outs.

        Yield each case, its result and whether its worker was new.
        """
        busy = [(s, s.worker, s.running) for s in self._slots if s.worker and s.running]
        wake_up = min(self._next_roll_call, *(slot.deadline for slot, _, _ in busy))
        ready = wait([worker.channel for _, worker, _ in busy], max(wake_up - time.monotonic(), 0))
        now, ended = time.monotonic(), set()
        if now >= self._next_roll_call:  # a dead worker's channel stays open while its child lives
            self._next_roll_call = now + _ROLL_CALL_SECONDS
            ended = {worker for _, worker, _ in busy if worker.server.ended(worker.pid)}
        for slot, worker, case in busy:
            silent = worker.channel not in ready and worker not in ended
            if silent and now < slot.deadline:
                continue
            reply = self._receive(worker, timed_out=silent)
            if isinstance(reply, Stepped):
                worker.run = reply.run
                if reply.step:
                    slot.deadline = max(slot.deadline, now + self._timeout)
                    self.on_step(case, reply)
            elif isinstance(reply, CaseResult):
                slot.worker = slot.running = None
                # Retry once if the fork server died. If it dies again, the case is taken to be the
                # cause.
                if not worker.server.alive and case not in self._orphaned:
                    self._orphaned.add(case)
                    self._start(slot, None, self._check_task(case))
                    continue
                settings = machine.settings_as_run(case, "cuda" if slot.gpu else "cpu")
                yield (
                    case,
                    replace(reply, case=case_id(case), settings=settings),
                    worker.tasks_sent == 1,
                )
            elif reply.value is None:
                self._retire(slot)
                self._start(slot, None, self._check_task(case))
            else:
                slot.running = None
                if reply.lines and reply.value.has_verdict:
                    self.on_lines(case, reply.lines)
                if reply.poisoned or worker.tasks_sent >= _CASES_PER_WORKER:
                    self._retire(slot)
                yield case, reply.value, worker.tasks_sent == 1

    def _receive(self, worker: Worker, timed_out: bool) -> Reply | Stepped | CaseResult:
        """Return the worker's message, or an error result if the worker crashed or timed out."""
        with suppress(EOFError, OSError):
            if not timed_out and worker.channel.poll():
                message: Reply | Stepped = worker.channel.recv()
                return message
        failure, output = worker.autopsy(self._timeout if timed_out else None)
        return failed(CaseResult("", "error", traceback=output), failure)

    def _retire(self, slot: _Slot) -> None:
        worker, slot.worker, slot.running = slot.worker, None, None
        if worker:
            self._stop(worker)

    def _stop(self, worker: Worker) -> None:
        worker.stop()
        self._stopped.append(worker)
        if len(self._stopped) > 4 * self.jobs:
            self._reap(keep=2 * self.jobs)  # the older ones have ended, so this does not wait

    def _reap(self, keep: int = 0) -> None:
        count = len(self._stopped) - keep
        ended, self._stopped = self._stopped[:count], self._stopped[count:]
        for server in {worker.server for worker in ended}:
            server.kill(*(worker.pid for worker in ended if worker.server is server), wait=True)
