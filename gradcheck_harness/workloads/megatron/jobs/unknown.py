"""Placeholders for values that a launch file does not determine, such as `$(date)`.

An unknown value is encoded as a "mark": a short string that is concatenated and copied like any
other text. A mark is an error only if it ends up in something that the fitted job keeps.
"""

import re
from enum import Enum, auto
from pathlib import PurePosixPath
from typing import NamedTuple

from ....core.redaction import marks_a_secret, redact

_OPENING, MARK_END = "\ue000", "\ue001"
_MARK = re.compile(f"{_OPENING}[0-9]+{MARK_END}")
_LONGEST_QUOTE = 80
_by_mark: dict[str, "Unknown"] = {}
_marks: dict["Unknown", str] = {}


class Doubt(Enum):
    """What a mark stands for."""

    TEXT = auto()
    """Any text."""
    WORD = auto()
    """One word that is not empty, such as a job's number."""
    OPTIONAL_WORD = auto()
    """One word or no text, such as a variable that a scheduler may set."""
    WORDS = auto()
    """Any number of words, as an unquoted `$(command)` gives."""
    VALUES = auto()
    """Any number of words that are not flags, as `*.bin` or `$(command)/logs` gives."""
    CONDITION = auto()
    """No text. The marked word is known, but it is unknown whether the script uses the word."""
    UNSET = auto()
    """No text. An unset variable stood here, which an error names if a value is then missing."""


class Unknown(NamedTuple):
    """A value or a condition that cannot be known from the launch file."""

    place: str
    """The file name and line number."""
    source: str
    """The expression as the file writes it."""
    variable: str = ""
    """The environment variable, or the number of the argument, that would supply the value."""
    kind: Doubt = Doubt.TEXT
    cause: str = "cannot be known from the file"
    """Why it is unknown, as the end of a sentence about `source`."""
    remedy: str = ""
    """What would make it known, other than setting `variable`."""

    @property
    def is_condition(self) -> bool:
        """Whether this decides if a word is used, and is not a part of the word."""
        return self.kind is Doubt.CONDITION

    @property
    def mark(self) -> str:
        """The string that stands for this unknown inside other text."""
        mark = _marks.setdefault(self, f"{_OPENING}{len(_marks)}{MARK_END}")
        _by_mark[mark] = self
        return mark

    def marked(self, kind: Doubt) -> str:
        """Return the mark of another kind of doubt that has the same origin."""
        return self._replace(kind=kind).mark

    def as_value(self) -> "Unknown":
        """Return the unknown for a value that is computed from this one."""
        return self._replace(kind=Doubt.TEXT)

    def supply(self) -> str:
        """Return the ways to make this known, as part of a sentence. There may be none."""
        way = ""
        if self.variable.isdecimal():
            way = "give each of the script's arguments with --arg"
        elif self.variable and not marks_a_secret(self.variable):
            way = f"set {self.variable} in the environment"
        return ", or ".join(filter(None, (self.remedy, way)))

    def explain(self, what: str, fix: str) -> str:
        """Return the error message that `what` depends on this unknown, ending with `fix`."""
        fix = ", or ".join(filter(None, (self.supply(), fix)))
        return (
            f"{self.place}: {what} depends on `{self.source}`, which {self.cause}. "
            f"{fix[0].upper()}{fix[1:]}."
        )


def _all_in(text: str) -> list[Unknown]:
    found = _MARK.findall(text) if _OPENING in text else ()
    return [_by_mark[mark] for mark in found if mark in _by_mark]


def count_marks(text: str) -> int:
    """Return the number of marks in the text."""
    return text.count(_OPENING)


def unknowns(text: str) -> list[Unknown]:
    """Return the unknowns that the text depends on. An unset variable is not one: it is empty."""
    return [unknown for unknown in _all_in(text) if unknown.kind is not Doubt.UNSET]


def unset_in(text: str) -> list[Unknown]:
    """Return the unset variables that were expanded to make the text."""
    return [unknown for unknown in _all_in(text) if unknown.kind is Doubt.UNSET]


def uncounted(word: str) -> Unknown | None:
    """Return the unknown that decides how many words this one really is, if there is one."""
    kinds = Doubt.CONDITION, Doubt.WORDS, Doubt.VALUES
    return next((unknown for unknown in _all_in(word) if unknown.kind in kinds), None)


def as_text(text: str) -> str:
    """Return the text for use within one word, so that no mark stands for several."""
    for unknown in set(_all_in(text)):
        if unknown.kind in (Doubt.WORDS, Doubt.VALUES):
            text = text.replace(unknown.mark, unknown.as_value().mark)
    return text


def bare(text: str) -> str:
    """Return the text without its marks."""
    return _MARK.sub("", text) if _OPENING in text else text


def file_name(word: str) -> str:
    """Return the last part of a path, without marks."""
    return PurePosixPath(bare(word)).name


def without_unset(text: str) -> str:
    """Return the text without the marks of unset variables."""
    if _OPENING not in text:
        return text
    return _MARK.sub(lambda match: "" if unset_in(match[0]) else match[0], text)


def as_written(text: str) -> str:
    """Return the text for display, with each unknown value as the launch file wrote it."""
    return _MARK.sub(
        lambda match: "".join(u.source for u in unknowns(match[0]) if not u.is_condition), text
    )


def shortened(text: str) -> str:
    """Return the start of a text from a launch file, for a message."""
    text = as_written(text)
    if len(text) <= _LONGEST_QUOTE:
        return text
    return f"{redact(text)[:_LONGEST_QUOTE]}…"  # A truncated secret would not be recognised.
