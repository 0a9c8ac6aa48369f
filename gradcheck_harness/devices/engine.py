"""What a workload needs from a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from ..sources.files import GraphSource

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}
POISON = 0xFF
"""The byte that fills freed memory. It makes NaN in every floating type."""


class StrayWrite(NamedTuple):
    """A graph's write to a freed tensor, with its size and the line that freed it, if known."""

    size: int | None = None
    place: str = ""
    tensor: str = ""
    used_at: str = ""
    """For a script: the captured line that uses the tensor.

    `tensor` is the script's name for it.
    """


class MemoryWatch:
    """Detects graphs that use freed memory. This base class leaves that to the graphs' replay."""

    def capturing(self) -> AbstractContextManager[None]:
        """Return a context manager to wrap around the capture."""
        return nullcontext()

    def stray_write(self) -> StrayWrite | None:
        """Return a graph's write to freed memory, if there was one.

        Call this once, after training.
        """
        return None


class Engine(ABC):
    """A device on which graphs are captured and replayed: a real GPU, or the CPU emulation."""

    device: torch.device
    graph_class: type[Any]

    @abstractmethod
    def graph_function(self, source: GraphSource) -> Callable[..., Any]:
        """Return the source's `make_graphed_callables`."""

    @abstractmethod
    def replays(self) -> int:
        """Return how many graphs this process has replayed."""

    @abstractmethod
    def host_random_state(self) -> bytes:
        """Return the state of torch's generator for tensors on the host."""

    @abstractmethod
    def forget_tracker(self) -> None:
        """Clear the states of the latest RNG tracker, which TE keeps for the whole process."""

    def running_own_code(self, seed: int) -> AbstractContextManager[list[str]]:
        """Return a context for running the user's code.

        It yields notes on what cannot be emulated.
        """
        return nullcontext([])

    def capability(self) -> int | None:
        """Return the major compute capability of the GPU in use."""
        return None

    def release_memory(self) -> None:  # noqa: B027
        """Give back what finished cases left in caches."""

    def memory_watch(self, trace_frees: bool) -> MemoryWatch:
        """Return a watch for one capture. Tracing is slow, and tells where a tensor was freed."""
        return MemoryWatch()
