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


class MemoryWatch:
    """Looks for graphs that use freed memory. This one leaves that to their replay."""

    def capturing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stray_write(self) -> str:
        """Return, after training, the freed tensor that a graph has written to, if any."""
        return ""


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

    def memory_watch(self, trace_frees: bool) -> MemoryWatch:
        """Return a watch for one capture. Tracing is slow, and tells where a tensor was freed."""
        return MemoryWatch()

    def recipe(self, case: Case) -> Any:
        return None

    def autocast(self, case: Case) -> AbstractContextManager[Any]:
        return nullcontext()

    def scaling_state(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Yield the FP8 scales and amax histories that the module itself holds."""
        return iter(())

    def attention_in_use(self) -> str:
        return ""
