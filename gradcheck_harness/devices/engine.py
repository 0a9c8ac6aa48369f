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
    """A graph's write to a freed tensor, with its bytes and the line that freed it, if known."""

    size: int | None = None
    place: str = ""
    tensor: str = ""
    used_at: str = ""
    """For a script: what it calls the tensor, and the captured line that uses it."""


class MemoryWatch:
    """Looks for graphs that use freed memory. This one leaves that to their replay."""

    def capturing(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stray_write(self) -> StrayWrite | None:
        """Call once, after training."""
        return None


class Engine(ABC):
    device: torch.device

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
        """TE keeps the states of the latest RNG tracker for the whole process."""

    def running_own_code(self, seed: int) -> AbstractContextManager[list[str]]:
        """Surround a run of the user's code. The list gathers what the engine cannot know of it."""
        return nullcontext([])

    def capability(self) -> int | None:
        """Return the major compute capability of the GPU in use."""
        return None

    def release_memory(self) -> None:  # noqa: B027
        """Give back what finished cases left in caches."""

    def memory_watch(self, trace_frees: bool) -> MemoryWatch:
        """Return a watch for one capture. Tracing is slow, and tells where a tensor was freed."""
        return MemoryWatch()
