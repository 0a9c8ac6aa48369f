"""Turning what a run raised into a reason."""

import sysconfig
import traceback
from pathlib import Path

from ..engines.sources import GraphSource
from ..errors import Unsupported, UsageError

_HOST_READ = ("not permitted when stream is capturing", "Cannot copy between CPU and CUDA")
_NO_ATTENTION = "No dot product attention backend is available"
_PACKAGE = str(Path(__file__).parents[1])
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_framework(filename: str) -> bool:
    """Return whether a file belongs to Python, torch, TE or the harness, and not to the user."""
    parts = Path(filename).parts
    return (
        filename.startswith((_PACKAGE, "<"))
        or (filename.startswith(_STANDARD_LIBRARY) and "site-packages" not in parts)
        or not {"torch", "transformer_engine"}.isdisjoint(parts)
    )


def root_cause(error: BaseException) -> BaseException:
    """Return the first exception: a failed capture raises again when it is closed."""
    while error.__context__ and not error.__suppress_context__:
        error = error.__context__
    return error


def why_unsupported(error: BaseException, source: GraphSource) -> str | None:
    """Return what the release or device lacks, if that is all that the exception says."""
    error = root_cause(error)
    if isinstance(error, Unsupported):
        return str(error)
    if _NO_ATTENTION in str(error):
        return "TE offers no such attention back end for this case on this machine"
    if isinstance(error, AttributeError):
        owner = getattr(error.obj, "__module__", "")
    else:
        owner = error.name or "" if isinstance(error, ImportError) else ""
    if source.is_release and str(owner).startswith("transformer_engine"):
        return f"this case cannot run {source.name}'s graph.py on the installed TE: {error}"
    return None


def describe(error: BaseException, phase: str, source: GraphSource) -> tuple[str, str]:
    """Return the reason and the cause label of an exception in the eager or the graphed run."""
    error = root_cause(error)
    if isinstance(error, UsageError):
        return str(error), "usage"
    frames = traceback.extract_tb(error.__traceback__)
    telling = [f for f in frames if f.filename == source.origin or not is_framework(f.filename)]
    frame = (telling or frames)[-1]
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    message = str(error).strip().partition("\n")[0][:400]
    if any(text in message for text in _HOST_READ):
        return (
            f"Host read during capture at {place} (`{frame.line}`): a graph cannot wait for a "
            "value, as .item(), .tolist() or `if tensor:` do. Keep the value on the device.",
            "host read",
        )
    name = type(error).__name__
    return f"The {phase} run raised {name} at {place}: {message}", f"{phase} {name}"
