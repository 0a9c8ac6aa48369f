"""Tracing which lines of a graph.py the graphed runs of a case execute."""

import sys
from collections.abc import Collection
from types import FrameType
from typing import Any

from ..core.reference import Run


class LineWatch:
    """A line tracer. Tracing is slow, so it is on only while some wanted line is still unseen."""

    def __init__(self) -> None:
        self._file, self._wanted, self._seen = "", set[int](), set[int]()

    def begin(self, file: str, wanted: Collection[int]) -> None:
        """Start a case, in which to look for the `wanted` lines of `file`."""
        self._file, self._wanted, self._seen = file, set(wanted), set()

    def enter(self, run: Run) -> None:
        """Turn tracing on or off for the current run. Only graphed runs are traced."""
        if self._wanted:
            is_needed = run.graphs and not self._wanted <= self._seen
            sys.settrace(self._on_call if is_needed else None)

    def end(self) -> frozenset[int]:
        """Stop tracing, and return the lines that ran."""
        if self._wanted:
            sys.settrace(None)
        return frozenset(self._seen)

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        return self._on_line if frame.f_code.co_filename == self._file else None

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            self._seen.add(frame.f_lineno)
        return self._on_line
