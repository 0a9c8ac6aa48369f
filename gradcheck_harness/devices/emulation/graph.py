"""Capture records operations against fixed memory. Replay runs the record and no other Python."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .allocations import Allocation
from .errors import FreedMemory, Gap, Refused
from .hosts import Sides
from .pool import Block, Pool
from .recording import Operation, Recorder
from .trees import leaves


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    replays = 0

    def __init__(self, *_: object, **__: object) -> None:
        self.reset()

    def __getattr__(self, name: str) -> Any:
        if hasattr(torch.cuda.CUDAGraph, name):
            raise Gap(f"CUDAGraph.{name}")
        raise AttributeError(f"'CUDAGraph' object has no attribute {name!r}")

    def reset(self) -> None:
        self.operations: list[Operation] | None = None
        self.memory: Pool | None = None
        self.scratch: list[Block] = []
        self.borrowed: dict[Allocation, torch.Size] = {}

    def pool(self) -> Pool | None:
        return self.memory

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Replay draws from the live generators, so there is nothing to register."""

    def instantiate(self) -> None:
        """The record is all there is to run."""

    def replay(self) -> None:
        if self.operations is None:
            raise Refused("replay was called on a graph that was never captured")
        Graph.replays += 1
        for allocation, shape in self.borrowed.items():
            if allocation.freed:
                raise FreedMemory(shape)
        with torch.no_grad(), torch._C.DisableTorchFunction():
            for func, args, kwargs, destinations, with_grad in self.operations:
                torch._C._set_grad_enabled(with_grad)  # some kernels save more for a backward
                for destination, result in zip(
                    destinations, leaves(func(*args, **kwargs)), strict=True
                ):
                    if destination is not None:
                        _store(destination, result)
        # A GPU may leave these intact by luck. Here a read after free fails every time.
        for block in self.scratch:
            block.poison()


def _store(destination: Tensor, result: Tensor) -> None:
    if destination.is_sparse:  # whose own `copy_` would move it to new memory
        destination._indices().copy_(result._indices())
        destination._values().copy_(result._values())
    else:
        destination.copy_(result)


@contextmanager
def capture(graph: Graph, pool: Pool | None = None, *_: object, **__: object) -> Iterator[None]:
    """Stands in for `torch.cuda.graph`."""
    graph.memory = pool or Pool()
    sides = Sides.current or Sides()
    recorder = Recorder(graph.memory, sides)
    Sides.capturing = True
    try:
        with nullcontext() if Sides.current else sides, recorder:
            yield
    finally:
        Sides.capturing = False
    graph.operations, graph.scratch = recorder.operations, graph.memory.free_blocks()
    graph.borrowed = recorder.borrowed
