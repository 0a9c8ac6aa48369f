"""Workers that start ahead of need.

Each error, and each failure that is confirmed, takes a fresh worker. On a GPU that one would first
spend seconds on its context and its first kernels.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping

from ..devices.machine import Gpu
from .messages import Task
from .processes import Worker


class Spares:
    """A GPU has one spare, and one more for each that it has used, as far as it has room."""

    def __init__(self, room: Mapping[Gpu, int], start: Callable[[Gpu], Worker]) -> None:
        self._room, self._start = room, start
        self._ready: defaultdict[Gpu, deque[Worker]] = defaultdict(deque)
        self._used: Counter[Gpu] = Counter()

    def refill(self, gpu: Gpu | None, warm_up: Task) -> None:
        while gpu and len(self._ready[gpu]) < min(1 + self._used[gpu], self._room[gpu]):
            self._ready[gpu].append(worker := self._start(gpu))
            worker.send(warm_up)

    def take(self, gpu: Gpu | None, warm_up: Task) -> Worker | None:
        """Return the spare that has had longest to get ready, if there is one."""
        if not gpu or not self._ready[gpu]:
            return None
        self._used[gpu] += 1
        worker = self._ready[gpu].popleft()
        self.refill(gpu, warm_up)
        return worker

    def drain(self) -> Iterator[Worker]:
        for ready in self._ready.values():
            while ready:
                yield ready.popleft()
