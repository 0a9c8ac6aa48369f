"""Spare workers, which start before they are needed.

Each error, and each failure that must be confirmed, needs a fresh worker. On a GPU, a new worker
first spends seconds on its CUDA context and its first kernels.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping

from ..devices.machine import Gpu
from .messages import WorkerTask
from .processes import Worker


class Spares:
    """The spare workers. A GPU gets one, plus one for each spare it has used, while it has room."""

    def __init__(self, room: Mapping[Gpu, int], start: Callable[[Gpu], Worker]) -> None:
        self._room, self._start = room, start
        self._ready: defaultdict[Gpu, deque[Worker]] = defaultdict(deque)
        self._used: Counter[Gpu] = Counter()

    def refill(self, gpu: Gpu | None, warm_up: WorkerTask) -> None:
        """Start spares on the GPU until it has its share, and send each the warm-up task."""
        while gpu and len(self._ready[gpu]) < min(1 + self._used[gpu], self._room[gpu]):
            self._ready[gpu].append(worker := self._start(gpu))
            worker.send(warm_up)

    def take(self, gpu: Gpu | None, warm_up: WorkerTask) -> Worker | None:
        """Return the spare that has had longest to get ready, if there is one."""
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
