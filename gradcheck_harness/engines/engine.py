"""What the check needs from a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ..cases.case import Case
from ..stacks.spec import DTYPES, LayerSpec
from .machine import DEFAULT_DTYPES
from .sources import GraphSource


class Engine(ABC):
    """The defaults describe an engine without FP8 and without a choice of attention."""

    device: torch.device

    def dtype_name(self, case: Case) -> str:
        return DEFAULT_DTYPES[self.device.type] if case.dtype == "auto" else case.dtype

    def dtype(self, case: Case) -> torch.dtype:
        return DTYPES[self.dtype_name(case)]

    @abstractmethod
    def require(self, case: Case) -> None:
        """Raise `Unsupported` if this device cannot run the case."""

    @abstractmethod
    def build(self, case: Case, spec: LayerSpec) -> nn.Module:
        """Return one layer of a built-in model."""

    @abstractmethod
    def checkpoint(self, module: nn.Module, *args: Tensor, **kwargs: Any) -> Any:
        """Call the module under a reentrant activation checkpoint."""

    @abstractmethod
    def graph_function(self, source: GraphSource) -> Callable[..., Any]:
        """Return the source's `make_graphed_callables`."""

    def reset(self, case: Case) -> None:  # noqa: B027
        """Put global state as a new process has it."""

    def release_memory(self) -> None:  # noqa: B027
        """Give back what finished cases left in caches."""

    def recipe(self, case: Case) -> Any:
        return None

    def autocast(self, case: Case) -> AbstractContextManager[Any]:
        return nullcontext()

    def scaling_state(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Yield the FP8 scales and amax histories that the module itself holds."""
        return iter(())

    def attention_in_use(self) -> str:
        return ""
