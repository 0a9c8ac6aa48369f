"""Finding the frames and the lines that belong to the user's own files."""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from ...core.origin import SourceLine
from ..exceptions import is_framework

_OWN_REFERENCES = 3  # The frame, our variable and the argument of `getrefcount` hold one each.


class Place(NamedTuple):
    """A line of a file. The default stands for an unknown place."""

    file: str = ""
    line: int = 0

    @classmethod
    def of(cls, frame: FrameType) -> "Place":
        """Return the line that a frame is running."""
        return cls(frame.f_code.co_filename, frame.f_lineno)

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}" if self.file else ""

    @property
    def source(self) -> str:
        """The text of the line, without its indentation."""
        return linecache.getline(self.file, self.line).strip()

    def quoted(self) -> SourceLine:
        """Return the place together with its text, for a report."""
        return SourceLine(str(self), self.source)


def syntax_nodes(file: str) -> list[ast.AST]:
    """Return all the nodes of a file's syntax tree, or none if the file cannot be parsed."""
    try:
        return list(ast.walk(ast.parse("".join(linecache.getlines(file)))))
    except SyntaxError:  # It is a notebook's cell, or a file that has been edited since.
        return []


@cache
def is_users(filename: str) -> bool:
    """Return whether a file is the user's own, and not part of Python or an installed package."""
    return not is_framework(filename) and not any(map(_holds_packages, Path(filename).parents))


def runs_users_code(frame: FrameType) -> bool:
    """Return whether a frame runs one of the user's lines.

    The methods that Python generates for dataclasses and named tuples have the same file name as a
    program that is given with `python -c`.
    """
    file = frame.f_code.co_filename
    is_generated = file == "<string>" and frame.f_globals.get("__name__") != "__main__"
    return not is_generated and is_users(file)


@cache
def _holds_packages(folder: Path) -> bool:
    if folder.name in ("site-packages", "dist-packages"):
        return True
    is_target = str(folder) in sys.path[1:]  # as `pip install --target` makes one
    return is_target and any(folder.glob("*.dist-info"))


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """Yield the frames of the stack, from the innermost outwards."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def user_frames(start: FrameType | None = None) -> list[FrameType]:
    """Return the frames in the user's files, from the innermost outwards.

    If there are none, the script is itself an installed package. Then all frames count, except
    those of Python, torch, TE and the harness.
    """
    outside = [frame for frame in frames(start) if not is_framework(frame.f_code.co_filename)]
    return list(filter(runs_users_code, outside)) or outside


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a frame's local variables, without making the frame keep their present values."""
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13, a function's frame keeps this dictionary, and so its values. We empty
    # it, unless the script also holds it through `locals()`, or a tracer would write it back.
    is_of_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    is_ours = type(snapshot) is dict and sys.getrefcount(snapshot) <= _OWN_REFERENCES
    if is_of_function and is_ours and not frame.f_trace:
        snapshot.clear()
    return variables


def here() -> Place:
    """Return the innermost line of the user's code that is running now."""
    return next(map(Place.of, user_frames()), Place())
