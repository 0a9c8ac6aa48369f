"""Values that a file does not tell. Each is a mark in the text, and goes where that does."""

import json
import re
from typing import NamedTuple

from ....core.redaction import marks_a_secret

_MARK = re.compile("\ue000([0-9a-f]+)\ue001")


class Unknown(NamedTuple):
    place: str
    """A file's name and a line's number."""
    source: str
    """As it is written there."""
    variable: str = ""
    """The variable that would settle it, if the caller's environment can."""
    is_condition: bool = False
    """The word that bears it is known, but not whether the script gets to it."""

    @property
    def mark(self) -> str:
        return f"\ue000{json.dumps(self).encode().hex()}\ue001"

    def explain(self, what: str, fix: str) -> str:
        setting = f"set {self.variable} in the environment"
        helps = bool(self.variable) and not marks_a_secret(self.variable)
        fixes = ", or ".join(filter(None, [setting * helps, fix]))
        return (
            f"{self.place}: {what} depends on `{self.source}`, which cannot be known from the "
            f"file. {fixes[0].upper()}{fixes[1:]}."
        )


def unknowns(text: str) -> list[Unknown]:
    return [Unknown(*json.loads(bytes.fromhex(code))) for code in _MARK.findall(text)]


def marks(*texts: str) -> str:
    """Return what stands for a value that is computed from these, if any is unknown."""
    found = (unknown for text in texts for unknown in unknowns(text))
    return next((unknown._replace(is_condition=False).mark for unknown in found), "")


def bare(text: str) -> str:
    return _MARK.sub("", text)


def as_written(text: str) -> str:
    def source(match: re.Match[str]) -> str:
        [unknown] = unknowns(match[0])
        return "" if unknown.is_condition else unknown.source

    return _MARK.sub(source, text)
