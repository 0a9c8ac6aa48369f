"""Turning what a run raised into a failure."""

import os
import re
import sysconfig
import traceback
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from ..core.errors import UsageError
from ..core.failure import Exceptional, Failure, HostRead, NotEmulated, Unusable
from ..core.redaction import redact
from ..core.reference import Run
from ..devices.emulation.errors import EmulationGap, Refused
from ..sources.runtimes import PACKAGE_UNDER_TEST

_HOST_READ = ("not permitted when stream is capturing", "Cannot copy between CPU and CUDA")
_PACKAGE = str(Path(__file__).parents[1])
_EMULATION = str(Path(_PACKAGE, "devices/emulation"))
_TORCH = Path(torch.__file__).parent
_IN_TE = re.compile(r"\btransformer_engine/(pytorch|common|debug)/")
_USERS_WITHOUT_A_FILE = ("<string>", "<stdin>", "<ipython-", "<python-input-")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_harness(filename: str) -> bool:
    """Return whether a file is one of this package's."""
    return filename.startswith(_PACKAGE + os.sep)


@cache
def is_framework(filename: str) -> bool:
    """Return whether a file belongs to Python, torch, TE or the harness, and not to the user."""
    path = Path(filename)
    if filename.startswith("<"):
        return not filename.startswith(_USERS_WITHOUT_A_FILE)
    return (
        is_harness(filename)
        or (filename.startswith(_STANDARD_LIBRARY) and "site-packages" not in path.parts)
        or _IN_TE.search(filename) is not None
        or path.is_relative_to(_TORCH)
    )


@cache
def is_under_test(filename: str) -> bool:
    """Return whether a file is part of a whole TE package that the user has asked to check."""
    package = os.environ.get(PACKAGE_UNDER_TEST)
    return package is not None and filename.startswith(package + os.sep)


def root_cause(error: BaseException) -> BaseException:
    """Return the first exception: a failed capture raises again when it is closed."""
    while error.__context__ and not error.__suppress_context__:
        error = error.__context__
    return error


class Raised(Exception):
    """A run's exception as data, which can come from another process."""

    def __init__(self, failure: Failure, trace: str, ranks: int = 1) -> None:
        super().__init__(failure, trace, ranks)
        self.failure, self.trace, self.ranks = failure, trace, ranks


def as_data(error: BaseException, run: Run, tested_file: str = "", rank: int = 0) -> Raised:
    """Classify a run's exception as a failure, placed at the last frame of the user's code.

    Frames in `tested_file` or in a package under test count as the user's, although they are TE's.
    """
    trace, outer = "".join(traceback.format_exception(error)), error.__traceback__
    error = root_cause(error)
    if isinstance(error, UsageError):
        return Raised(Unusable(run=run.name, rank=rank, message=str(error)), trace)
    frames = traceback.extract_tb(error.__traceback__)
    # A cause that a library has caught holds none of its callers' frames.
    stack = [*traceback.extract_tb(outer), *frames]
    telling = [
        frame
        for frame in stack
        if frame.filename == tested_file
        or is_under_test(frame.filename)
        or not is_framework(frame.filename)
    ]
    frame = (telling or frames)[-1]
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    message = redact(str(error)).strip().partition("\n")[0][:400] or frame.line or ""
    if isinstance(error, EmulationGap):
        failure: Failure = NotEmulated(feature=message)
    elif frames[-1].filename.startswith(_EMULATION) and not isinstance(
        error, Refused | AttributeError
    ):
        failure = NotEmulated(
            feature=f"the operation that raised {type(error).__name__} ({message})"
        )
    # CUDA's errors are all of one class, so only their words tell them apart.
    elif any(text in message for text in _HOST_READ):
        failure = HostRead(run=run.name, source_line=frame.line or "")
    else:
        failure = Exceptional(run=run.name, exception=type(error).__name__, message=message)
    return Raised(replace(failure, rank=rank, place=place), trace)
