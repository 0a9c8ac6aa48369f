"""Placeholders for values that a launch file does not determine, such as `$1` or `$(date)`.

An unknown value is encoded as a "mark": a short string that is concatenated and copied like any
other text. A mark is an error only if it ends up in something that the fitted job keeps.
"""

import json
import re
from typing import NamedTuple

from ....core.redaction import marks_a_secret

_MARK = re.compile("\ue000([0-9a-f]+)\ue001")


class Unknown(NamedTuple):
    """A value or a condition that cannot be known from the launch file."""

    place: str
    """The file name and line number."""
    source: str
    """The expression as the file writes it."""
    variable: str = ""
    """The environment variable that the user could set to supply the value, if there is one."""
    is_condition: bool = False
    """True if the marked word is known, but it is unknown whether the script uses the word."""

    @property
    def mark(self) -> str:
        """The string that stands for this unknown inside other text."""
        return f"\ue000{json.dumps(self).encode().hex()}\ue001"

    def explain(self, what: str, fix: str) -> str:
        """Return the error message that `what` depends on this unknown, ending with `fix`."""
        if self.variable and not marks_a_secret(self.variable):
            fix = f"set {self.variable} in the environment, or {fix}"
        return (
            f"{self.place}: {what} depends on `{self.source}`, which cannot be known from the "
            f"file. {fix[0].upper()}{fix[1:]}."
        )


def unknowns(text: str) -> list[Unknown]:
    """Return the unknowns whose marks are in the text."""
    return [Unknown(*json.loads(bytes.fromhex(code))) for code in _MARK.findall(text)]


def marks(*texts: str) -> str:
    """Return the mark for a value computed from these texts. It is empty if all are known."""
    found = (unknown for text in texts for unknown in unknowns(text))
    return next((unknown._replace(is_condition=False).mark for unknown in found), "")


def bare(text: str) -> str:
    """Return the text without its marks."""
    return _MARK.sub("", text)


def as_written(text: str) -> str:
    """Return the text for display, with each unknown value as the launch file wrote it."""

    def source(match: re.Match[str]) -> str:
        [unknown] = unknowns(match[0])
        return "" if unknown.is_condition else unknown.source

    return _MARK.sub(source, text)
