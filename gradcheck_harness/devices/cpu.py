"""The CPU engine: a real graph.py on emulated graphs."""

from collections.abc import Callable
from typing import Any

import torch

from ..sources.files import GraphSource
from .emulation import loader
from .engine import Engine


class CpuEngine(Engine):
    def __init__(self) -> None:
        self.device = torch.device("cpu")

    def graph_function(self, source: GraphSource) -> Callable[..., Any]:
        return loader.torch_function() if source.name == "torch" else loader.te_function(source)
