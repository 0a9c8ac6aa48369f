"""The errors that the harness raises on purpose."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from .redaction import redact

DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class UsageError(Exception):
    """Bad input, or a machine that cannot do what was asked. The text names cause and fix."""

    def __init__(self, text: str) -> None:
        super().__init__(redact(text))


class UnloadablePackage(UsageError):
    """Importing the TE of a checkout or of another environment failed."""


class UnfitPackage(UnloadablePackage):
    """A checkout's Python does not work on the compiled extension of the installed TE."""


class Unsupported(Exception):
    """A release or a device lacks something that a case needs, so the case is skipped."""


class UnsupportedMidway(Unsupported):
    """The missing feature showed up during a capture, so the process cannot be reused."""


@contextmanager
def error_prefix(prefix: str) -> Iterator[None]:
    """Put `prefix` before the message of any `UsageError` that the block raises."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{prefix}{error}") from None


def no_space(out: Path | None = None) -> str:
    """Return the message for a full disk. It names `out` or TMPDIR, whichever has less space."""
    temporary = Path(os.environ.get("TMPDIR") or "/tmp")
    if out and _free_bytes(out) <= _free_bytes(temporary):
        return f"No space is left for the reports in {out}. Free some, or choose another --out."
    return (
        f"No space is left in {temporary}, where each run keeps its tensors and what the script "
        "writes. Free some, or set TMPDIR to another folder."
    )


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free


def suggest(word: str, valid: Iterable[str]) -> str:
    """Return a sentence that names the nearest valid word, or all of them if none is near."""
    words = list(valid)
    if nearest := get_close_matches(word, words, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from {', '.join(words)}."
