"""The CPU engine: a real graph.py, plain torch layers and emulated graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from ..cases.case import Case
from ..errors import Unsupported
from ..stacks import torch_layers
from ..stacks.spec import LayerSpec
from .emulation import loader
from .engine import Engine
from .sources import GraphSource


class CpuEngine(Engine):
    def __init__(self) -> None:
        self.device = torch.device("cpu")

    def require(self, case: Case) -> None:
        if case.recipe != "none":
            raise Unsupported(f"the {case.recipe} recipe needs TE's kernels, and so a GPU")
        if case.weight_cache or case.earlier_capture == "weight_cache":
            raise Unsupported("the weight cache needs TE's kernels, and so a GPU")
        if case.model == "mlp" and case.bias and case.delay_wgrad != "none":
            raise Unsupported("TE's kernels decide which bias of an MLP is delayed; it needs a GPU")
        if case.attention != "auto":
            raise Unsupported("choosing an attention back end needs TE's kernels, and so a GPU")

    def build(self, case: Case, spec: LayerSpec) -> nn.Module:
        return torch_layers.build(case, spec)

    def checkpoint(self, module: nn.Module, *args: Tensor, **kwargs: Any) -> Any:
        # The public `checkpoint` does the same, after seconds spent importing the compiler.
        return CheckpointFunction.apply(lambda *inputs: module(*inputs, **kwargs), True, *args)

    def graph_function(self, source: GraphSource) -> Callable[..., Any]:
        return loader.torch_function() if source.name == "torch" else loader.te_function(source)
