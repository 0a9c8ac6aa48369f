"""Capture records operations against fixed memory. Replay runs the record and no other Python."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar

import numpy
import torch
from torch import Tensor

from .errors import EmulationGap, FreedMemory, Refused
from .hosts import Sides
from .pool import Allocation, MemoryBlock, MemoryPool
from .recording import CapturedCall, CaptureMode
from .streams import Caller, launch
from .trees import leaves

_REAL = torch.cuda.CUDAGraph
_REPLAYED_POOLS: "weakref.WeakSet[MemoryPool]" = weakref.WeakSet()


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    replays = 0
    tracked: ClassVar[dict[str, torch.Generator]] = {}
    """The states of TE's RNG tracker."""

    is_announced: ClassVar[Callable[[], bool] | None] = None
    """TE's `is_graph_capturing`, while its function runs."""

    def __init__(self, *_: object, **__: object) -> None:
        self.reset()

    def __getattr__(self, name: str) -> Any:
        if hasattr(_REAL, name):
            raise EmulationGap(f"CUDAGraph.{name}")
        raise AttributeError(f"'CUDAGraph' object has no attribute {name!r}")

    def reset(self) -> None:
        """Discard the captured operations and their memory."""
        self.operations: list[CapturedCall] | None = None
        self.memory: MemoryPool | None = None
        self.scratch: list[MemoryBlock] = []
        self._registered: set[int] = set()
        self.borrowed: dict[Allocation, torch.Size] = {}

    def pool(self) -> MemoryPool | None:
        """Return the graph's memory pool, which another capture may share."""
        return self.memory

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Note that the generator is registered. Replay draws from the live generators anyway."""
        self._registered.add(generator._cdata)  # type: ignore[attr-defined]

    def instantiate(self) -> None:
        """Do nothing, since the recorded operations need no compiling."""

    def capture_begin(self, pool: MemoryPool | None = None, *_: object, **__: object) -> None:
        """Start recording operations, with their results placed in `pool` or in a new pool."""
        if Graph.is_announced and not Graph.is_announced():
            raise Refused("is_graph_capturing() is false during the capture")
        self.memory = pool or MemoryPool()
        sides = Sides.current or Sides()
        self._recorder, self._modes = CaptureMode(self.memory, sides), ExitStack()
        # A real capture writes nothing, so the results of earlier replays must outlast this one.
        for block in (block for pool in _REPLAYED_POOLS for block in pool.used_blocks()):
            self._modes.callback(numpy.copyto, block.bytes, block.bytes.copy())
        if not Sides.current:
            self._modes.enter_context(sides)
        self._modes.enter_context(self._recorder)
        Sides.capturing = True

    def capture_end(self) -> None:
        """Stop recording.

        Raise `Refused` if the graph draws from an unregistered tracked generator.
        """
        Sides.capturing = False
        self._modes.close()
        assert self.memory is not None
        self.operations, self.scratch = self._recorder.operations, self.memory.free_blocks()
        self.borrowed = self._recorder.borrowed
        del self._recorder
        unregistered = {state._cdata for state in Graph.tracked.values()} - self._registered  # type: ignore[attr-defined]
        drawn_from = (operation.kwargs.get("generator") for operation in self.operations)
        if unregistered and any(g is not None and g._cdata in unregistered for g in drawn_from):
            raise Refused("a graph draws from a tracked generator that was not registered with it")

    def use_freed(self, allocation: Allocation, shape: torch.Size) -> None:
        """Handle a replay that uses a freed tensor.

        `everywhere.bear_witness` replaces this method.
        """
        raise FreedMemory(shape)

    def replay(self) -> None:
        """Run the recorded operations on the current stream."""
        if self.operations is None or self.memory is None:
            raise Refused("replay was called on a graph that was never captured")
        Graph.replays += 1
        _REPLAYED_POOLS.add(self.memory)
        launch(partial(self._run, self.operations))

    def _run(self, operations: list[CapturedCall]) -> None:
        for allocation, shape in self.borrowed.items():
            if allocation.freed:
                self.use_freed(allocation, shape)
        with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            for operation in operations:
                with torch.inference_mode() if operation.in_inference_mode else nullcontext():
                    _replay(operation)
        # A GPU may leave these intact by luck. Here a read after free fails every time.
        for block in self.scratch:
            block.poison()


def _replay(operation: CapturedCall) -> None:
    torch._C._set_grad_enabled(operation.with_grad)  # Some kernels save more for a backward pass.
    results = leaves(operation.func(*operation.args, **operation.kwargs))
    for destination, result in zip(operation.destinations, results, strict=True):
        if destination is not None:
            _store(destination, result)


def _store(destination: Tensor, result: Tensor) -> None:
    if destination.is_sparse:  # whose own `copy_` would move it to new memory
        destination._indices().copy_(result._indices())
        destination._values().copy_(result._values())
    else:
        destination.copy_(result)


@contextmanager
def capture(
    cuda_graph: Graph, pool: MemoryPool | None = None, *_: object, **__: object
) -> Iterator[None]:
    """Stands in for `torch.cuda.graph`."""
    Caller.is_busy = False  # `torch.cuda.graph` synchronizes first
    cuda_graph.capture_begin(pool)
    try:
        yield
    finally:
        cuda_graph.capture_end()
