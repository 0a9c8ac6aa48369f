"""Emulated graphs behind `torch.cuda`'s own names, for a process that runs a user's script."""

import sys
from collections.abc import Callable

import torch

from .errors import FreedMemory
from .graph import Graph
from .loader import CUDA_GRAPHS, torch_function
from .pool import Allocation, MemoryPool
from .recording import CaptureMode, Witness

_CAPTURABLE = "_get_capturable_supported_devices"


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


def emulate_graphs(on_freed_memory: Callable[[Allocation], None]) -> None:
    """It lasts as long as the process. `torch.cuda.is_available()` stays false."""
    replacements = CUDA_GRAPHS | {"make_graphed_callables": torch_function()}
    for name, replacement in replacements.items():
        for home in (torch.cuda, torch.cuda.graphs):
            if hasattr(home, name):
                setattr(home, name, replacement)
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim.") and hasattr(module, _CAPTURABLE):
            setattr(module, _CAPTURABLE, lambda supports_xla=True: ["cpu"])
    if hasattr(torch.accelerator, "Graph"):
        vars(torch.accelerator).update(
            Graph=_AcceleratorGraph, synchronize=CUDA_GRAPHS["synchronize"]
        )
    bear_witness(Witness(), on_freed_memory)


def bear_witness(witness: Witness, on_freed_memory: Callable[[Allocation], None]) -> None:
    """Tell the witness what graphs use. A graph that uses freed memory is reported, and goes on."""

    def use_old_bytes(graph: Graph, allocation: Allocation, shape: torch.Size) -> None:
        """As a GPU mostly does. The wrong numbers then tell more than a refusal would."""
        if allocation.moved:
            raise FreedMemory(shape)
        on_freed_memory(allocation)

    CaptureMode.witness = witness
    Graph.use_freed = use_old_bytes  # type: ignore[assignment,method-assign]
