"""A pool of worker processes that checks cases and survives whatever they do."""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path

from ..cases.case import Case
from ..cases.ids import case_id
from ..cases.limits import DEFAULT_TIMEOUT, MAX_JOBS
from ..cases.rules import recorded_elements
from ..engines import machine, sources
from ..errors import UsageError, suggest
from ..results import CaseResult, RunInfo
from .balance import batches
from .confirm import Confirmer, Outcome
from .messages import CheckCase, LoadModel, Reply
from .processes import ForkServer, Worker, fork_server

DEVICES = ("auto", "cuda", "cpu")
_CUDA_START_SECONDS = 30  # on top of the time-out, for a worker's first case
_CASES_PER_WORKER = 500  # then it is replaced, so that no leak in the code under test adds up
_GPU_BYTES_PER_WORKER = 3 << 30  # its context, its workspaces and the allocator's cache
_BYTES_PER_ELEMENT = 24  # up to four bytes, in three runs, each flattened once for comparing


@dataclass
class _Slot:
    gpu: machine.Gpu | None
    worker: Worker | None = None
    queue: deque[Case] = field(default_factory=deque)
    running: Case | None = None
    deadline: float = 0.0


class Pool:
    """Use as a context manager. `prepare` checks the input, and `run` checks the cases."""

    def __init__(
        self,
        device: str = "auto",
        jobs: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        folder: Path | None = None,
    ) -> None:
        self._device, self._jobs, self._timeout = device.lower(), jobs, timeout
        if self._device not in DEVICES:
            raise UsageError(f"unknown device {device!r}. {suggest(self._device, DEVICES)}")
        if jobs is not None and not 1 <= jobs <= MAX_JOBS:
            raise UsageError(f"jobs is {jobs}. Use 1 to {MAX_JOBS}, or leave it out.")
        if not timeout > 0:
            raise UsageError(f"timeout is {timeout}. Give the seconds that one case may take.")
        self.sources: dict[str, sources.GraphSource] = {}
        self.first_gpu = 0
        self._folder = folder or Path.cwd()
        self._models: dict[str, str] = {}
        self._slots: list[_Slot] = []
        self._stopped: list[int] = []
        self._server: ForkServer  # from the first `prepare`

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for slot in self._slots:
            self._retire(slot)
        self._reap()

    @property
    def jobs(self) -> int:
        return len(self._slots)

    def prepare(self, cases: Sequence[Case]) -> RunInfo:
        """Fetch and load all that the cases name, so that bad input stops a run at its start."""
        for name in dict.fromkeys(case.graph_source for case in cases):
            self.source(name)
        if not self._slots or not self._server.alive:
            self._server, self._stopped = fork_server(self._device), []
            self._slots = [_Slot(gpu) for gpu in self._places(cases)]
        for model in dict.fromkeys(case.model for case in cases if case.own_model):
            if model not in self._models:
                self._models[model] = self._load_model(model)
        gpus = self._server.gpus
        return RunInfo(
            engine="cuda" if gpus else "cpu",
            device=" and ".join(sorted({gpu.name for gpu in gpus})) or "cpu",
            versions=machine.versions(),
            graph_sources={name: source.sha256 for name, source in self.sources.items()},
            model_files=dict(self._models),
            environment=machine.numeric_environment(),
        )

    def source(self, name: str) -> sources.GraphSource:
        if name not in self.sources:
            self.sources[name] = sources.resolve(name, self._folder)
        return self.sources[name]

    def results(self, cases: Iterable[Case], confirm: bool = True) -> dict[Case, CaseResult]:
        return dict(self.run(batches(dict.fromkeys(cases)), confirm))

    def run(
        self, work: Iterable[Sequence[Case]], confirm: bool = True
    ) -> Generator[Outcome, None, None]:
        """Yield each case's result as it becomes final. A batch stays with one worker."""
        pending, confirmer = iter(work), Confirmer()
        need_fresh: deque[Case] = deque()
        final: list[Outcome] = []
        try:
            while True:
                for slot in self._slots:
                    if slot.running is None:
                        self._feed(slot, pending, need_fresh)
                yield from final  # only now, so that no worker waits for the consumer
                if all(slot.running is None for slot in self._slots):
                    return
                final = []
                for case, result, fresh in self._collect():
                    done, again = confirmer.review(case, result, fresh or not confirm)
                    final += done
                    need_fresh += again
        finally:
            for slot in self._slots:
                slot.queue.clear()
                if slot.running is not None:
                    self._retire(slot)

    def _places(self, cases: Sequence[Case]) -> list[machine.Gpu | None]:
        """Return the GPU of each worker."""
        gpus = self._server.gpus
        if not gpus:
            return [None] * (self._jobs or machine.usable_cores())
        largest = max(map(recorded_elements, cases), default=0)
        need = _GPU_BYTES_PER_WORKER + _BYTES_PER_ELEMENT * largest
        turns = [gpus[(self.first_gpu + turn) % len(gpus)] for turn in range(len(gpus))]
        if self._jobs:
            return [turns[index % len(turns)] for index in range(self._jobs)]
        cores = machine.usable_cores()
        roomy = [
            g
            for depth in range(1, cores + 1)
            for g in turns
            if depth * need <= (g.free_bytes or need)
        ]
        return list(roomy[:cores] or turns[:1])

    def _load_model(self, model: str) -> str:
        worker = Worker(self._server, self._slots[0].gpu, self._folder)
        worker.send(LoadModel(model))
        reply = self._receive(worker, worker.channel.poll(max(self._timeout, DEFAULT_TIMEOUT)))
        if not isinstance(reply, Reply):
            raise UsageError(f"cannot load the model {model}. {reply[0]}.")
        self._stop(worker)
        if isinstance(reply.value, UsageError):
            raise reply.value
        return str(reply.value)

    def _feed(
        self, slot: _Slot, pending: Iterator[Sequence[Case]], need_fresh: deque[Case]
    ) -> None:
        if need_fresh:
            self._retire(slot)
            slot.queue.appendleft(need_fresh.popleft())
        if not slot.queue:
            slot.queue.extend(next(pending, ()))
        if not slot.queue:
            # Sharing an eager run saves less than an idle core loses.
            donor = max((other.queue for other in self._slots), key=len)
            slot.queue.extend(donor.pop() for _ in range((len(donor) + 1) // 2))
        if not slot.queue:
            return
        start = _CUDA_START_SECONDS if slot.gpu and slot.worker is None else 0
        slot.worker = slot.worker or Worker(self._server, slot.gpu, self._folder)
        slot.running = slot.queue.popleft()
        slot.deadline = time.monotonic() + self._timeout + start
        slot.worker.send(CheckCase(slot.running, self.source(slot.running.graph_source)))

    def _collect(self) -> Iterator[tuple[Case, CaseResult, bool]]:
        """Wait for answers or time-outs. Yield each with whether its process was fresh."""
        busy = [(s, s.worker, s.running) for s in self._slots if s.worker and s.running]
        patience = min(slot.deadline for slot, _, _ in busy) - time.monotonic()
        ready = wait([worker.channel for _, worker, _ in busy], min(max(patience, 0), 3600))
        now = time.monotonic()
        for slot, worker, case in busy:
            if worker.channel not in ready and now < slot.deadline:
                continue
            reply = self._receive(worker, worker.channel in ready)
            slot.running = None
            if isinstance(reply, Reply):
                result = reply.value
                if reply.poisoned or worker.jobs_sent >= _CASES_PER_WORKER:
                    self._retire(slot)
            else:
                slot.worker = None
                result = self._lost(case, *reply)
            yield case, result, worker.jobs_sent == 1

    def _receive(self, worker: Worker, ready: bool) -> Reply | tuple[str, str]:
        if not ready:
            return worker.autopsy(self._timeout)
        try:
            reply: Reply = worker.channel.recv()
        except (EOFError, OSError):
            return worker.autopsy(None)
        return reply

    def _lost(self, case: Case, reason: str, output: str) -> CaseResult:
        settings = case.settings()
        if case.dtype == "auto":
            settings["dtype"] = machine.DEFAULT_DTYPES["cuda" if self._server.gpus else "cpu"]
        cause = "time-out" if reason.startswith("Timed out") else "crash"
        return CaseResult(case_id(case), "error", f"{reason}.", settings, cause, traceback=output)

    def _retire(self, slot: _Slot) -> None:
        worker, slot.worker, slot.running = slot.worker, None, None
        if worker:
            self._stop(worker)

    def _stop(self, worker: Worker) -> None:
        worker.stop()
        self._stopped.append(worker.pid)
        if len(self._stopped) > 4 * self.jobs:
            self._reap(keep=2 * self.jobs)  # the older ones have ended, so this does not wait

    def _reap(self, keep: int = 0) -> None:
        count = len(self._stopped) - keep
        ended, self._stopped = self._stopped[:count], self._stopped[count:]
        if ended:
            self._server.kill(*ended, wait=True)
