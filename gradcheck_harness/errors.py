"""The errors that the harness raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(Exception):
    """Bad input, or a machine that cannot do what was asked. The text names cause and fix."""


class Unsupported(Exception):
    """A release or a device lacks something that a case needs, so the case is skipped."""


class UnsupportedMidway(Unsupported):
    """The lack showed only during a capture, which leaves the process unfit for more."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """Return a sentence that names the nearest valid word, or all of them if none is near."""
    words = list(valid)
    if nearest := get_close_matches(word, words, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from {', '.join(words)}."
