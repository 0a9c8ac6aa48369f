"""Lines of the user's own files."""

import inspect
import linecache
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from ..exceptions import is_framework

_OWN_REFERENCES = 3  # the frame's, a variable, and the argument of `getrefcount`


class Place(NamedTuple):
    file: str = ""
    line: int = 0

    @classmethod
    def of(cls, frame: FrameType) -> "Place":
        return cls(frame.f_code.co_filename, frame.f_lineno)

    def __str__(self) -> str:
        return f"{Path(self.file).name}:{self.line}" if self.file else ""

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


@cache
def is_users(filename: str) -> bool:
    return not is_framework(filename) and not any(map(_holds_packages, Path(filename).parents))


@cache
def _holds_packages(folder: Path) -> bool:
    if folder.name in ("site-packages", "dist-packages"):
        return True
    is_target = str(folder) in sys.path[1:]  # as `pip install --target` makes one
    return is_target and any(folder.glob("*.dist-info"))


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = start or sys._getframe(1)
    while frame:
        yield frame
        if frame.f_back is None:
            return
        frame = frame.f_back


def user_frames(start: FrameType | None = None) -> list[FrameType]:
    """Where the script is itself an installed package, any frames but torch's and ours."""
    outside = [frame for frame in frames(start) if not is_framework(frame.f_code.co_filename)]
    return [frame for frame in outside if is_users(frame.f_code.co_filename)] or outside


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a frame's local variables, without making the frame keep their present values."""
    snapshot = frame.f_locals
    variables = dict(snapshot)
    # Before Python 3.13, a function's frame stores this dictionary. It is emptied again, unless
    # the script has it too, from `locals()`.
    is_of_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    is_ours = type(snapshot) is dict and sys.getrefcount(snapshot) <= _OWN_REFERENCES
    if is_of_function and is_ours and not frame.f_trace:  # A tracer would write it back, emptied.
        snapshot.clear()
    return variables


def here() -> Place:
    return next(map(Place.of, user_frames()), Place())
