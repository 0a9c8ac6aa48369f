"""Finds out which of some given source lines a process runs."""

import os
import sys
import threading
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any

from ..sources.statements import LOADED

Line = tuple[str, int]
"""A file and a line number."""
_MONITORING: Any = getattr(sys, "monitoring", None)
_TOOL_ID = 4  # Python reserves 0, 1, 2 and 5 for debuggers, coverage tools and the like.


class LineWatch:
    """Adds each of the `wanted` lines that runs to `seen`.

    From Python 3.12 on, that costs almost nothing and covers all threads. Older versions can trace
    only the threads that Python starts, which leaves out those of autograd on a GPU.
    """

    def __init__(self, wanted: Mapping[str, Set[int]], seen: set[Line]) -> None:
        self._wanted, self._seen = wanted, seen
        self._files = {_real(file): file for file in wanted}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the code that runs inside this block."""
        if not self._wanted:
            yield
            return
        for module in list(sys.modules.values()):
            if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
                self._note(file, LOADED)
        with self._monitoring() if _MONITORING else self._tracing():
            yield

    def _note(self, filename: str, line: int) -> bool:
        """Note that a line has run, and return whether its file is watched."""
        if (file := self._files.get(_real(filename))) and line in self._wanted[file]:
            self._seen.add((file, line))
        return file is not None

    @contextmanager
    def _monitoring(self) -> Iterator[None]:
        events, watched = _MONITORING.events, list[CodeType]()

        def on_start(code: CodeType, _: int) -> object:
            if self._note(code.co_filename, LOADED):
                watched.append(code)
                _MONITORING.set_local_events(_TOOL_ID, code, events.LINE)
            return _MONITORING.DISABLE

        def on_line(code: CodeType, line: int) -> object:
            self._note(code.co_filename, line)
            return _MONITORING.DISABLE

        _MONITORING.use_tool_id(_TOOL_ID, __name__)
        _MONITORING.register_callback(_TOOL_ID, events.PY_START, on_start)
        _MONITORING.register_callback(_TOOL_ID, events.LINE, on_line)
        _MONITORING.set_events(_TOOL_ID, events.PY_START)
        _MONITORING.restart_events()
        try:
            yield
        finally:
            _MONITORING.set_events(_TOOL_ID, 0)
            for code in watched:
                _MONITORING.set_local_events(_TOOL_ID, code, 0)
            _MONITORING.free_tool_id(_TOOL_ID)

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        def on_call(frame: FrameType, *_: object) -> Any:
            return on_line if self._note(frame.f_code.co_filename, LOADED) else None

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            if event == "line":
                self._note(frame.f_code.co_filename, frame.f_lineno)
            return on_line

        for install in threading.settrace, sys.settrace:
            install(on_call)
        try:
            yield
        finally:
            for install in threading.settrace, sys.settrace:
                install(None)


@cache
def _real(file: str) -> str:
    """Return a file's real path, or its name if that is not absolute, as inside a wheel."""
    return os.path.realpath(file) if file.startswith(os.sep) else file
