"""Matches the patterns of `case`, `[[ ]]` and `${NAME#pattern}`, and regular expressions."""

import re
from collections.abc import Iterable
from fnmatch import translate
from glob import escape

from .store import CHARACTERS_PER_STEP

_BRACKETS = r"\[[!^]?[\w.,+ =/-]+\]"
_PLAIN_PATTERN = re.compile(rf"(?:{_BRACKETS}|[^\[\\(]|(?<![?*+@!])\()*")
_PLAIN_REGEX = re.compile(
    rf"(?:(?:(?!\[!){_BRACKETS}|\\[^\w<>`']|[\w.,:/ =-])[*+?]?|\)\??|[(|^$])*"
)
# Each further repetition or choice multiplies the time that a failing match can take.
_MOST_REPEATS, _MOST_CHOICES = 3, 6
_COST_OF_A_MATCH = 200  # In characters, apart from those that it reads.

Pieces = Iterable[tuple[str, bool]]
"""The parts of a pattern, each with whether it is quoted, and so matches only itself."""


def glob_pattern(pieces: Pieces) -> re.Pattern[str] | None:
    """Compile a pattern of `*`, `?` and simple brackets, or return None for any other."""
    parts = []
    for text, quoted in pieces:
        if not (quoted or _PLAIN_PATTERN.fullmatch(text)):
            return None
        parts.append(escape(text) if quoted else text.replace("[^", "[!"))
    return re.compile(translate("".join(parts)))


def regex_pattern(pieces: Pieces) -> re.Pattern[str] | None:
    """Compile a regular expression that means the same in Python as in bash, or return None."""
    text = "".join(re.escape(text) if quoted else text for text, quoted in pieces)
    repeats, choices = (len(re.findall(signs, text)) for signs in (r"[*+]", r"[?(]"))
    if not _PLAIN_REGEX.fullmatch(text) or repeats > _MOST_REPEATS or choices > _MOST_CHOICES:
        return None
    try:
        return re.compile(re.sub(r"(?<!\\)\$", r"\\Z", text), re.DOTALL)
    except re.error:
        return None


def replacing_steps(text: str, operator: str) -> float:
    """Return the most work that `replaced` does, in steps of the interpreter."""
    matches = len(text) ** (2 if operator in ("/", "//") else 1)
    return matches * (len(text) + _COST_OF_A_MATCH) / CHARACTERS_PER_STEP


def replaced(text: str, operator: str, pattern: re.Pattern[str], new: str) -> str:
    """Apply `${text#pattern}`, `${text%pattern}`, `${text/pattern/new}` or a variant of them."""
    ends = range(len(text) + 1)
    if operator not in ("/", "//"):
        is_longest = len(operator) == 2
        if "#" in operator:
            found = (n for n in (ends[::-1] if is_longest else ends) if pattern.match(text, 0, n))
            return next((new + text[n:] for n in found), text)
        found = (n for n in (ends if is_longest else ends[::-1]) if pattern.match(text, n))
        return next((text[:n] + new for n in found), text)
    parts, start = [], 0
    while start < len(text):
        end = next((n for n in ends[:start:-1] if pattern.match(text, start, n)), None)
        if end and operator == "/":
            return text[:start] + new + text[end:]
        parts.append(new if end else text[start])
        start = end or start + 1
    return "".join(parts)
