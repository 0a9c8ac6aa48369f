"""Which lines of a graph.py the graphed runs of a case reach, by Python's own tracing."""

import sys
from collections.abc import Collection
from types import FrameType
from typing import Any

from ..core.reference import Run


class LineWatch:
    """Tracing is slow, so it is on only while a wanted line is yet to be seen."""

    def __init__(self) -> None:
        self._file, self._wanted, self._seen = "", set[int](), set[int]()

    def begin(self, file: str, wanted: Collection[int]) -> None:
        self._file, self._wanted, self._seen = file, set(wanted), set()

    def enter(self, run: Run) -> None:
        if self._wanted:
            is_needed = run.graphs and not self._wanted <= self._seen
            sys.settrace(self._on_call if is_needed else None)

    def end(self) -> frozenset[int]:
        if self._wanted:
            sys.settrace(None)
        return frozenset(self._seen)

    def _on_call(self, frame: FrameType, *_: object) -> Any:
        return self._on_line if frame.f_code.co_filename == self._file else None

    def _on_line(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "line":
            self._seen.add(frame.f_lineno)
        return self._on_line
