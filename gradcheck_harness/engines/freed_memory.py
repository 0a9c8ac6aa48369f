"""Showing that a real graph uses freed memory, which otherwise stays intact or not by luck.

All memory that is free outside the graphs' pool is claimed and filled with ones, which is NaN in
every floating type. A graph that reads it gives wrong numbers, and one that writes leaves a mark.
"""

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .engine import MemoryWatch

_ALL_ONES = 0xFF
_DEFAULT_POOL = (0, 0)
_LARGEST_SMALL_BLOCK = 1 << 20


class CudaMemoryWatch(MemoryWatch):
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
                self._claim()
                if self._trace_frees:
                    scope.enter_context(self._recording_frees())
            begin(*args, **kwargs)

        with ExitStack() as scope:
            scope.enter_context(
                mock.patch.object(torch.cuda.CUDAGraph, "capture_begin", begin_after_claiming)
            )
            yield
            gc.collect()  # what only a cycle holds is freed sooner or later
        self._claim()
        self._fill()

    def stray_write(self) -> str:
        # There can be thousands of small claims, so they are looked at together.
        small = [t for t in self._claimed if len(t) <= _LARGEST_SMALL_BLOCK]
        large = [t for t in self._claimed if len(t) > _LARGEST_SMALL_BLOCK]
        lowest = [t.min() for t in ([torch.cat(small), *large] if small else large)]
        if not lowest or torch.stack(lowest).min() == _ALL_ONES:
            return ""
        marks = [(t, (t != _ALL_ONES).nonzero()[:1].flatten().tolist()) for t in self._claimed]
        return describe_write(
            [t.data_ptr() + at for t, first in marks for at in first], self._frees
        )

    def _claim(self) -> None:
        for handle, sizes in requests_that_fill(torch.cuda.memory_snapshot()).items():
            # A block goes only to the stream that it was first made for.
            stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
            with torch.cuda.stream(stream):
                self._claimed += [torch.empty(n, dtype=torch.uint8, device="cuda") for n in sizes]

    def _fill(self) -> None:
        torch.cuda.synchronize()  # another stream may still be at work on a block that it freed
        if self._claimed:
            torch._foreach_zero_(self._claimed)
            torch._foreach_add_(self._claimed, _ALL_ONES)

    @contextmanager
    def _recording_frees(self) -> Iterator[None]:
        torch.cuda.memory._record_memory_history(stacks="python")
        try:
            yield
            traces = torch.cuda.memory._snapshot()["device_traces"]
            self._frees = [e for trace in traces for e in trace if e["action"] == "free_requested"]
        finally:
            torch.cuda.memory._record_memory_history(None)


def requests_that_fill(segments: Sequence[dict[str, Any]]) -> dict[int, list[int]]:
    """Return, by stream, the sizes of allocations that leave the default pool no free block."""
    sizes: defaultdict[int, list[int]] = defaultdict(list)
    for segment in (s for s in segments if tuple(s["segment_pool_id"]) == _DEFAULT_POOL):
        for size in (block["size"] for block in segment["blocks"] if block["state"] == "inactive"):
            piece = _LARGEST_SMALL_BLOCK if segment["segment_type"] == "small" else size
            sizes[segment["stream"]] += [min(piece, size - at) for at in range(0, size, piece)]
    # The allocator takes the smallest block that fits, so split the large ones first.
    return {stream: sorted(wanted, reverse=True) for stream, wanted in sizes.items()}


def describe_write(addresses: Sequence[int], frees: Sequence[dict[str, Any]]) -> str:
    """Name the first tensor to be freed of those that lay at the addresses, if it is on record."""
    for free in frees:
        if any(0 <= address - free["addr"] < free["size"] for address in addresses):
            places = [
                f" at {Path(frame['filename']).name}:{frame['line']}"
                for frame in free["frames"]
                if "torch" not in Path(frame["filename"]).parts and frame["name"] != "wrapper"
            ]
            return f"a tensor of {free['size']} bytes that capture freed{''.join(places[:1])}"
    return "a tensor from before the capture"
