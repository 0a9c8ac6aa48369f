"""The CPU engine: a real graph.py on emulated graphs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from ..sources.files import GraphSource
from .emulation import loader
from .emulation.graph import Graph
from .emulation.hosts import Sides, own_code
from .engine import Engine


class CpuEngine(Engine):
    """Runs cases without a GPU, by emulating capture and replay."""

    def __init__(self) -> None:
        self.device, self.graph_class = torch.device("cpu"), Graph

    def replays(self) -> int:
        return Graph.replays

    def host_random_state(self) -> bytes:
        state = Sides.current.random_state if Sides.current else torch.get_rng_state()
        return state.numpy().tobytes()

    def forget_tracker(self) -> None:
        Graph.tracked.clear()

    def running_own_code(self, seed: int) -> AbstractContextManager[list[str]]:
        return own_code(seed)

    def graph_function(self, source: GraphSource) -> Callable[..., Any]:
        return loader.torch_function() if source.name == "torch" else loader.te_function(source)
