"""The types of axis values, and how each is parsed from what people type."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import UsageError, suggest
from .limits import MAX_CASES, MAX_GRAPHS

RELEASE = re.compile(r"\d+\.\d+\.\d+(\.post\d+|rc\d+)?")


@dataclass(frozen=True)
class Kind:
    """How one value is parsed from text and written back. Paths are relative to a given folder."""

    read: Callable[[str, Path], Any]
    write: Callable[[Any], str] = str
    choices: tuple[Any, ...] = ()
    has_ranges: bool = False
    separator: str | None = "[,;]"
    parts: Callable[[str], tuple[str, ...]] | None = None
    """Splits a value that is a list of settings. A grid may build one from `NAME.part` keys."""
    holds_secrets: bool = False
    """Whether a value is a command or a list of flags, which may contain a secret."""
    from_python: Callable[[Any], object] = lambda given: given
    """Converts an object that stands for one value, such as a function, into that value's text."""

    def read_all(self, raw: object, folder: Path) -> list[Any]:
        """Read one value, a list, or text such as `1, 2, 4` or `1-4`, without repeats."""
        values: dict[Any, None] = {}
        for text in self._texts(raw, folder):
            span = re.fullmatch(r"(\d+)\s*(?:-|\u2013|\.\.)\s*(\d+)", text)
            if span and self.has_ranges:
                values.update(dict.fromkeys(self._range(span[1], span[2], folder)))
            else:
                values[self.read(text, folder)] = None
            if len(values) > MAX_CASES:
                raise UsageError(f"more than {MAX_CASES:,} values. Split the grid over runs.")
        if not values:
            raise UsageError("no values, so the grid is empty. Give at least one.")
        return list(values)

    def _range(self, first: str, last: str, folder: Path) -> list[Any]:
        low, high = _whole(first), _whole(last)
        if high < low:
            raise UsageError(f"the range {low}-{high} runs backwards. Write {high}-{low}.")
        if high - low >= MAX_CASES:
            raise UsageError(
                f"the range {low}-{high} is over the limit of {MAX_CASES:,} cases. Shorten it."
            )
        return [self.read(str(number), folder) for number in range(low, high + 1)]

    def _texts(self, raw: object, folder: Path) -> Iterable[str]:
        raw = self.from_python(raw)
        if isinstance(raw, range) and raw[MAX_CASES:]:
            raise UsageError(f"{raw} is over the limit of {MAX_CASES:,} cases. Shorten it.")
        if isinstance(raw, list | tuple | range):
            return [text for item in raw for text in self._texts(item, folder)]
        if not isinstance(raw, str | int | float | os.PathLike):
            raise UsageError(f"{raw!r} is neither a value nor a list of values.")
        text = str(raw).strip()
        if self.separator is None:
            return [text]
        # A path may hold a comma, and be followed by `:FUNCTION` or `@REVISION`.
        paths = text.rsplit(":", 1)[0], re.sub(r"@[^@,;]*$", "", text)
        if any(path and os.path.exists(folder / path) for path in paths):  # noqa: PTH110 - never raises
            return [text]
        parts = re.split(self.separator, text)
        return [bare for part in parts if (bare := part.strip().strip("[]").strip(" '\""))]


def _whole(text: str) -> int:
    if not re.fullmatch(r"[+-]?\d[\d_]{0,17}(\.0*)?", text):
        raise UsageError(f"{text!r} is not a whole number of up to 18 digits.")
    return int(text.partition(".")[0].replace("_", ""))


def whole(low: int, high: int) -> Kind:
    """Return the kind of the whole numbers from `low` to `high`."""

    def read(text: str, _: Path) -> int:
        number = _whole(text)
        if not low <= number <= high:
            raise UsageError(f"{number} is out of range. Use {low} to {high:,}.")
        return number

    return Kind(read, has_ranges=True)


def choice(*names: str, aliases: Mapping[str, str] | None = None) -> Kind:
    """Return the kind whose values are these words. `aliases` are other spellings of them."""

    def read(text: str, _: Path) -> str:
        word = re.sub(r"[- ]", "_", text.lower().removeprefix("torch."))
        word = (aliases or {}).get(word, word)
        if word in ("false", "off", "no") and "none" in names:
            return "none"
        if word not in names:
            raise UsageError(f"unknown value {text!r}. {suggest(word, names)}")
        return word

    return Kind(read, choices=names)


def _flag(text: str, _: Path) -> bool:
    if text.lower() in ("true", "yes", "on", "1"):
        return True
    if text.lower() in ("false", "no", "off", "0"):
        return False
    raise UsageError(f"unknown value {text!r}. {suggest(text.lower(), ['true', 'false'])}")


def _fraction(text: str, _: Path) -> float:
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise UsageError(f"{text!r} is not a number. Write one such as 0.1.") from None
    if not 0 <= number < 1:
        raise UsageError(f"{text} is out of range. Use 0 or more, and less than 1.")
    return number


def _layers(text: str, folder: Path) -> tuple[int, ...]:
    parts = text.split("+")
    count = whole(0, MAX_GRAPHS) if parts[1:] else COUNT
    counts = tuple(count.read(part.strip(), folder) for part in parts)
    if not any(counts):
        raise UsageError(f"{text} has no layer. Give one chunk a layer or more.")
    return counts


def read_path(text: str, folder: Path) -> str:
    """Return a path, made relative if it is in the working directory so that ids are portable."""
    if "\0" in text:
        raise UsageError(f"{text!r} is not a path.")
    path = Path(os.path.abspath(folder / os.path.expanduser(text)))  # noqa: PTH100, PTH111
    if not path.is_relative_to(Path.cwd()):
        return str(path)
    relative = str(path.relative_to(Path.cwd()))
    return f"./{relative}" if named_source(relative) else relative


def named_source(text: str) -> str | None:
    """Return the canonical form of `installed`, `torch` or a release, and None for other text."""
    if text.lower() in ("installed", "torch"):
        return text.lower()
    if short := re.fullmatch(r"[vV]?(\d+\.\d+)(\.\d+(?:\.post\d+|rc\d+)?)?", text):
        return short[1] + (short[2] or ".0")
    return None


_DTYPE_ALIASES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float": "fp32",
    "float64": "fp64",
    "double": "fp64",
}
DTYPE = choice("auto", "bf16", "fp16", "fp32", "fp64", aliases=_DTYPE_ALIASES)
COUNT = whole(1, MAX_GRAPHS)
FLAG = Kind(_flag, lambda value: str(value).lower(), choices=(False, True))
FRACTION = Kind(_fraction, lambda value: repr(value) if value else "0")
LAYERS = Kind(_layers, lambda counts: "+".join(map(str, counts)), has_ranges=True)
GRAPH_SOURCE = Kind(lambda text, folder: named_source(text) or read_path(text, folder))
