"""Detecting a real graph's use of freed memory, which otherwise shows only by luck.

All free memory outside the graphs' pool is allocated and filled with 0xFF bytes, which are NaN in
every floating type. A graph that reads it gives wrong numbers, and one that writes leaves a mark.
"""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.patches import always, patch
from .engine import POISON, MemoryWatch, StrayWrite

_DEFAULT_POOL = (0, 0)
_LARGEST_SMALL_BLOCK = 1 << 20


class CudaMemoryWatch(MemoryWatch):
    """Poisons the GPU's free memory after a capture, and later looks for writes to it."""

    def __init__(self, trace_frees: bool) -> None:
        self._trace_frees = trace_frees
        self._claimed: list[Tensor] = []
        self._frees: list[dict[str, Any]] = []

    @contextmanager
    def capturing(self) -> Iterator[None]:
        begin, begun = torch.cuda.CUDAGraph.capture_begin, False

        def begin_after_claiming(*args: Any, **kwargs: Any) -> None:
            nonlocal begun
            if not begun:
                begun = True
                # torch unmaps empty segments before each graph. A claim keeps its segment mapped.
                self._claimed += claim_free_memory()
                if self._trace_frees:
                    scope.enter_context(self._recording_frees())
            begin(*args, **kwargs)

        with ExitStack() as scope:
            scope.enter_context(patch("claim before capture", always(begin_after_claiming)))
            yield
            gc.collect()  # what only a cycle holds is freed sooner or later
        self._claimed += claim_free_memory()
        poison(self._claimed)

    def stray_write(self) -> StrayWrite | None:
        if not self._claimed:
            return None
        torch._foreach_add_(self._claimed, 1)  # which turns an intact byte into zero
        highest = torch.stack(torch._foreach_max(self._claimed)).tolist()
        marked = [tensor for tensor, byte in zip(self._claimed, highest, strict=True) if byte]
        if not marked:
            return None
        addresses = [tensor.data_ptr() + int(tensor.nonzero()[0]) for tensor in marked]
        return find_write(addresses, self._frees)

    @contextmanager
    def _recording_frees(self) -> Iterator[None]:
        torch.cuda.memory._record_memory_history(stacks="python")
        try:
            yield
            traces = torch.cuda.memory._snapshot()["device_traces"]
            self._frees = [e for trace in traces for e in trace if e["action"] == "free_requested"]
        finally:
            torch.cuda.memory._record_memory_history(None)


def claim_free_memory() -> list[Tensor]:
    """Take all free memory outside the graphs' pool."""
    torch.cuda.synchronize()
    claimed = []
    # A block goes only to the stream that it was first made for.
    for handle, requests in groupby(
        requests_that_fill(torch.cuda.memory_snapshot()), itemgetter(0)
    ):
        stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
        with torch.cuda.stream(stream):
            claimed += [torch.empty(size, dtype=torch.uint8, device="cuda") for _, size in requests]
    return claimed


def poison(claimed: list[Tensor]) -> None:
    """Fill the claimed tensors with the poison byte."""
    # In two launches, on the stream that replays: a launch and a wait per block cost 5% of a case.
    if claimed:
        torch._foreach_zero_(claimed)
        torch._foreach_add_(claimed, POISON)


def requests_that_fill(segments: Sequence[dict[str, Any]]) -> list[tuple[int, int]]:
    """Return the stream and size of allocations that leave the default pool no free block."""
    requests = []
    for segment in (s for s in segments if tuple(s["segment_pool_id"]) == _DEFAULT_POOL):
        for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
            piece = _LARGEST_SMALL_BLOCK if segment["segment_type"] == "small" else size
            requests += [(segment["stream"], min(piece, size - at)) for at in range(0, size, piece)]
    # The allocator takes the smallest block that fits, so split the large ones first.
    return sorted(requests, key=lambda request: (request[0], -request[1]))


def find_write(addresses: Sequence[int], frees: Sequence[dict[str, Any]]) -> StrayWrite:
    """Describe the earliest freed tensor that held one of the addresses, if its free was traced."""
    for free in frees:
        if any(0 <= address - free["addr"] < free["size"] for address in addresses):
            places = [
                f"{Path(frame['filename']).name}:{frame['line']}"
                for frame in free["frames"]
                if "torch" not in Path(frame["filename"]).parts and frame["name"] != "wrapper"
            ]
            return StrayWrite(free["size"], "".join(places[:1]))
    return StrayWrite()
