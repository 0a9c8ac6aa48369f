"""Emulated graphs behind `torch.cuda`'s own names, for a process that runs a user's script."""

from collections.abc import Callable
from typing import Any

import torch

from ...core.patches import always, patch
from .draws import HostDraws, OnDraw
from .errors import FreedMemory
from .graph import Graph
from .hosts import Sides
from .loader import CUDA_GRAPHS, torch_function
from .pool import Allocation, MemoryPool
from .recording import CaptureMode, Witness


class _AcceleratorGraph(Graph):
    """Stands in for `torch.accelerator.Graph`, which is its own context manager."""

    def __init__(self, *_: object, pool: MemoryPool | None = None, **__: object) -> None:
        super().__init__()
        self._shared_pool = pool

    def capture_begin(self, *_: object, **__: object) -> None:
        super().capture_begin(self._shared_pool)

    def __enter__(self) -> None:
        self.capture_begin()

    def __exit__(self, *_: object) -> None:
        self.capture_end()


def _synchronize_accelerator(*_: object) -> None:
    """Stand in for `torch.accelerator.synchronize`. Dynamo refuses one function under two names."""
    synchronize: Any = CUDA_GRAPHS["synchronize"]
    synchronize()


def emulate_graphs(on_freed_memory: Callable[[Allocation], None]) -> None:
    """Emulate graphs for the rest of the process. `torch.cuda.is_available()` stays false."""
    replacements = CUDA_GRAPHS | {"make_graphed_callables": torch_function()}
    patch("emulated graphs", {name: always(value) for name, value in replacements.items()})
    patch("capturable optimizers", always(lambda supports_xla=True: ["cpu"]))
    if hasattr(torch.accelerator, "Graph"):
        patch(
            "emulated accelerator graphs",
            {"Graph": always(_AcceleratorGraph), "synchronize": always(_synchronize_accelerator)},
        )
    bear_witness(Witness(), on_freed_memory)


def allow_host_draws(on_draw: OnDraw) -> None:
    """Let a capture read the random numbers that a GPU machine would draw on its host."""
    Sides.host_draws = HostDraws(on_draw)


def bear_witness(witness: Witness, on_freed_memory: Callable[[Allocation], None]) -> None:
    """Tell the witness which memory graphs use, and call `on_freed_memory` if any was freed."""

    def use_old_bytes(graph: Graph, allocation: Allocation, shape: torch.Size) -> None:
        """Use the old bytes, as a GPU usually does. Wrong numbers tell more than an error."""
        if allocation.moved:
            raise FreedMemory(shape)
        on_freed_memory(allocation)

    CaptureMode.witness = witness
    Graph.use_freed = use_old_bytes  # type: ignore[assignment,method-assign]
