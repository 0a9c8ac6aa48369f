"""The controller's handles on the fork server, on each worker and on the spare workers."""

import atexit
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import IO, NamedTuple

from ..core.errors import UsageError
from ..core.failure import Crash, Failure, TimeOut
from ..core.reference import Run
from ..devices.machine import Gpu, numeric_environment
from ..sources.runtimes import Runtime
from .interpreters import server_command, server_environment, worker_environment, worker_import_path
from .messages import IN_WORKER, BeforeImports, Ended, Fork, Kill, WorkerTask

_LOG_TAIL_BYTES = 4000


class ServerDied(UsageError):
    """The fork server ended unexpectedly."""


class Ready(NamedTuple):
    """What a fork server reports once it has imported torch and TE."""

    gpus: list[Gpu]
    versions: dict[str, str]


class ForkServer:
    """Starts the fork server, and sends it requests. `server.py` is the other side."""

    def __init__(
        self,
        device: str,
        preload: tuple[str, ...],
        variables: dict[str, str],
        runtime: Runtime,
        before_imports: BeforeImports | None,
    ) -> None:
        """Start the server without waiting, so that several servers can import side by side."""
        self.runtime, self._lock = runtime, threading.Lock()
        self._control, theirs = Pipe()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `close`
        with theirs:
            self._process = subprocess.Popen(
                [*server_command(runtime), str(theirs.fileno()), device, *preload],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                env=server_environment(runtime) | variables,
                start_new_session=True,  # Ctrl-C reaches the controller alone, which then tidies up
            )
        with suppress(OSError):  # A dead server shows when its answer is read.
            self._control.send(before_imports)

    @cached_property
    def ready(self) -> Ready:
        """The server's report. This waits for its imports, and raises `UsageError` if they fail."""
        with self._exchange(lambda: f"importing torch and TE crashed:\n{_tail(self._log)}"):
            if isinstance(answer := self._control.recv(), UsageError):
                raise answer
        return Ready(*answer)

    @property
    def alive(self) -> bool:
        """Whether the server's process is still running."""
        return self._process.poll() is None

    def fork(self, request: Fork, channel: int, log: int) -> int:
        """Start a worker with these descriptors as its channel and its log.

        Return its process id.
        """
        with self._exchange():
            self._control.send(request)
            for descriptor in (channel, log):
                send_handle(self._control, descriptor, self._process.pid)
            return int(self._control.recv())

    def kill(self, *pids: int, wait: bool) -> list[int]:
        """Kill these workers. With `wait`, return their exit codes."""
        return self._ask(Kill(pids, wait), [-signal.SIGKILL] * len(pids))

    def ended(self, *pids: int) -> list[int]:
        """Return the process ids of those of these workers that have ended."""
        return self._ask(Ended(pids), list(pids))

    def _ask(self, request: Kill | Ended, if_dead: list[int]) -> list[int]:
        with suppress(ServerDied), self._exchange():
            self._control.send(request)
            return list(self._control.recv())
        return if_dead  # its workers died with it

    def close(self) -> None:
        """Stop the server, and with it all its workers."""
        self._control.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.1)
        self._process.kill()  # unloading torch takes a second, and nothing depends on it
        self._process.wait()
        self._log.close()

    @contextmanager
    def _exchange(
        self, explain: Callable[[], str] = lambda: "the fork server died"
    ) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except BaseException as error:
                why = explain()
                self.close()  # after an interrupted exchange, the two sides are out of step
                if isinstance(error, EOFError | OSError):
                    raise ServerDied(f"{why}\nRun `gradcheck doctor`.") from None
                raise


_SERVERS: dict[str, ForkServer] = {}


def fork_server(
    device: str,
    preload: tuple[str, ...],
    variables: dict[str, str],
    runtime: Runtime,
    before_imports: BeforeImports | None = None,
) -> ForkServer:
    """Return a server that lasts until it is closed, so that TE is imported only once."""
    if os.environ.get(IN_WORKER):
        raise UsageError(
            "the model file starts a check as it is imported. Put that call under "
            '`if __name__ == "__main__":`.'
        )
    choosers = [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "PATH", "PYTHONPATH")]
    key = repr((device, preload, variables, runtime, numeric_environment(), choosers))
    if key not in _SERVERS or not _SERVERS[key].alive:
        _SERVERS[key] = ForkServer(device, preload, variables, runtime, before_imports)
        atexit.register(_SERVERS[key].close)
    return _SERVERS[key]


class Worker:
    """One worker process, with its channel and the file that catches its output."""

    def __init__(self, server: ForkServer, gpu: Gpu | None, folder: Path) -> None:
        self.server = server
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by `stop`
        self.channel, theirs = Pipe()
        self.tasks_sent = 0
        self.run: Run | None = None
        """The run of the current case that is in progress."""
        environment = worker_environment(server.runtime)
        environment |= {"CUDA_VISIBLE_DEVICES": gpu.id} if gpu else {}
        with theirs, ExitStack() as unless_forked:
            unless_forked.callback(self._close)
            request = Fork(str(folder), worker_import_path(server.runtime, folder), environment)
            self.pid = server.fork(request, theirs.fileno(), self._log.fileno())
            unless_forked.pop_all()

    def send(self, task: WorkerTask) -> None:
        """Send the worker a task, and clear its log."""
        self.tasks_sent += task.action != "warm up"
        self.run = None
        self._log.truncate(0)
        with suppress(OSError):  # a dead worker shows when its answer is read
            self.channel.send(task)

    def stop(self) -> None:
        """Kill the worker without waiting, because releasing a GPU takes about a second."""
        self.server.kill(self.pid, wait=False)
        self._close()

    def _close(self) -> None:
        self.channel.close()
        self._log.close()

    def autopsy(self, timed_out_after: float | None) -> tuple[Failure, str]:
        """Clean up after a worker that died or hangs. Return the failure and its last output."""
        if timed_out_after is not None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGUSR1)
            time.sleep(0.1)
        [code] = self.server.kill(self.pid, wait=True)
        output = _tail(self._log)
        self._close()
        frame = re.search(r'most recent call first\):\n\s+File "(.+)", line (\d+)', output)
        place = f"{Path(frame[1]).name}:{frame[2]}" if frame else ""
        run = self.run.name if self.run else None
        if timed_out_after is not None:
            return TimeOut(run=run, place=place, seconds=timed_out_after), output
        return Crash(run=run, place=place, exit_code=code), output


class Spares:
    """Spare workers, which start before they are needed.

    Each error, and each failure that must be confirmed, needs a fresh worker. On a GPU, a new
    worker first spends seconds on its CUDA context and its first kernels. A GPU gets one spare,
    plus one for each spare of the current runtime that it has used, while it has room.
    """

    def __init__(
        self,
        room: Mapping[Gpu, int],
        start: Callable[[Gpu, Runtime], Worker],
        stop: Callable[[Worker], None],
    ) -> None:
        self._room, self._start, self._stop = room, start, stop
        self._ready: defaultdict[Gpu, deque[Worker]] = defaultdict(deque)
        self._used: Counter[Gpu] = Counter()

    def refill(self, gpu: Gpu | None, warm_up: WorkerTask) -> None:
        """Start spares on the GPU until it has its share, and send each the warm-up task."""
        while gpu and len(self._ready[gpu]) < min(1 + self._used[gpu], self._room[gpu]):
            self._ready[gpu].append(worker := self._start(gpu, warm_up.runtime))
            worker.send(warm_up)

    def take(self, gpu: Gpu | None, warm_up: WorkerTask) -> Worker | None:
        """Return the spare that has had longest to get ready, if there is one.

        Spares of another runtime are stopped, since a run finishes one runtime before the next.
        """
        while gpu and self._ready[gpu] and self._ready[gpu][0].server.runtime != warm_up.runtime:
            self._stop(self._ready[gpu].popleft())
            self._used[gpu] = 0
        if not gpu or not self._ready[gpu]:
            return None
        self._used[gpu] += 1
        worker = self._ready[gpu].popleft()
        self.refill(gpu, warm_up)
        return worker

    def drain(self) -> Iterator[Worker]:
        """Remove and yield all spares, for the caller to stop."""
        for ready in self._ready.values():
            while ready:
                yield ready.popleft()


def _tail(log: IO[bytes]) -> str:
    log.seek(max(0, log.seek(0, os.SEEK_END) - 16 * _LOG_TAIL_BYTES))
    text = log.read().decode(errors="replace").partition("\nExtension modules:")[0]
    dump = re.search(r"Fatal Python error|Current thread", text)
    return text[dump.start() :][:_LOG_TAIL_BYTES] if dump else text[-_LOG_TAIL_BYTES:]
