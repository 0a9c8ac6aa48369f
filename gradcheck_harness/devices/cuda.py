"""The CUDA engine, which runs real graphs.

TE is imported inside functions, so that reproducers can copy them from here.
"""

import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch

from ..core.patches import patch, require
from ..sources.files import GraphSource
from .engine import Engine, MemoryWatch
from .freed_memory import CudaMemoryWatch

_CACHE_LIMIT_BYTES = 1 << 30
_CAPTURE_FLAG = ("set_capture_start", "set_capture_end", "is_graph_capturing")


class CudaEngine(Engine):
    """Runs cases on a GPU, with the installed torch and TE."""

    def __init__(self) -> None:
        self.device, self.graph_class = torch.device("cuda"), torch.cuda.CUDAGraph
        # Backward then runs on the calling thread, with the same kernels but no thread switches.
        torch.autograd.set_multithreading_enabled(False)
        self._replays = 0
        patch("replay count", self._counting)

    def _counting(self, replay: Callable[..., None]) -> Callable[..., None]:
        def counted(graph: torch.cuda.CUDAGraph) -> None:
            self._replays += 1
            replay(graph)

        return counted

    def replays(self) -> int:
        return self._replays

    def host_random_state(self) -> bytes:
        return torch.get_rng_state().numpy().tobytes()

    def forget_tracker(self) -> None:
        import transformer_engine.pytorch as te

        te.distributed.set_all_rng_states({})

    def capability(self) -> int | None:
        return torch.cuda.get_device_capability()[0] if torch.cuda.is_initialized() else None

    def graph_function(self, source: GraphSource) -> Callable[..., Any]:
        import transformer_engine.pytorch as te

        if source.name == "torch":
            return torch.cuda.make_graphed_callables
        names = vars(te.graph)
        if source.is_swapped:
            require("TE's capture flag")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                names = swap_in(source.code())
        function: Callable[..., Any] = names["make_graphed_callables"]
        return function

    def release_memory(self) -> None:
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _CACHE_LIMIT_BYTES:
            torch.cuda.empty_cache()

    def memory_watch(self, trace_frees: bool) -> MemoryWatch:
        has_snapshots = torch.cuda.get_allocator_backend() == "native"
        return CudaMemoryWatch(trace_frees) if has_snapshots else MemoryWatch()


def swap_in(code: CodeType | bytes) -> dict[str, Any]:
    """Run another graph.py on the installed TE, and return its names."""
    import transformer_engine.pytorch as te

    exec(code, names := {"__name__": "gradcheck_graph", "__package__": te.__name__})
    # TE's layers ask the installed module whether a capture is under way.
    names.update({name: getattr(te.graph, name) for name in _CAPTURE_FLAG})
    return names
