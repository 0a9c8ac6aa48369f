"""Emulated graphs behind `torch.cuda`'s own names, for a process that runs a user's script."""

import sys
from collections.abc import Callable

import torch

from .allocations import Allocation
from .graph import Graph
from .loader import torch_function
from .stand_ins import CUDA_GRAPHS

_CAPTURABLE = "_get_capturable_supported_devices"


def emulate_graphs(on_freed_memory: Callable[[], None]) -> None:
    """It lasts as long as the process. `torch.cuda.is_available()` stays false."""
    replacements = CUDA_GRAPHS | {"make_graphed_callables": torch_function()}
    for name, replacement in replacements.items():
        for home in (torch.cuda, torch.cuda.graphs):
            if hasattr(home, name):
                setattr(home, name, replacement)
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.optim.") and hasattr(module, _CAPTURABLE):
            setattr(module, _CAPTURABLE, lambda supports_xla=True: ["cpu"])

    refuse = Graph.use_freed

    def use_old_bytes(graph: Graph, allocation: Allocation, shape: torch.Size) -> None:
        """As a GPU mostly does. The wrong numbers then tell more than a refusal would."""
        if allocation.moved:
            refuse(graph, allocation, shape)
        on_freed_memory()

    Graph.use_freed = use_old_bytes  # type: ignore[assignment,method-assign]
