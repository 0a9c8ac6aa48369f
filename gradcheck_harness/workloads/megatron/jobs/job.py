"""A job's flags and variables, from words and back."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ....core.errors import UsageError
from .options import options
from .unknown import as_written, bare, unknowns

Words = tuple[str, ...]
ASSIGNMENT = re.compile(r"[A-Z_][A-Z0-9_]*=")
_SPLIT_BY_MISTAKE = (
    "-size-schedule",
    "--split",
    "-path",
    "-exp-name",
)  # none is kept in a fitted job
_HOLDS_FLAGS = re.compile(r"ARGS|OPTS|OPTIONS|FLAGS|PARAMS|CONFIG|EXTRA", re.IGNORECASE)


class Flags(dict[str, Words]):
    """Each flag with its words. The getters fall back on Megatron's defaults."""

    def text(self, flag: str) -> str:
        default = options()[flag].default
        return " ".join(self[flag]) if flag in self else "" if default is None else str(default)

    def number(self, flag: str, unset: int = 0) -> int:
        text = self.text(flag)
        if text and not re.fullmatch(r"\d[\d_]{0,17}", text):
            raise UsageError(f"{flag} is {text!r}. Megatron takes a whole number there.")
        return int(text.replace("_", "")) if text else unset

    def fraction(self, flag: str) -> float:
        try:
            return float(self.text(flag) or 0)
        except ValueError:
            text = self.text(flag)
            raise UsageError(f"{flag} is {text!r}. Megatron takes a number there.") from None

    def put(self, flag: str, *values: object) -> None:
        self[flag] = tuple(map(str, values))

    def remove(self, *flags: str) -> None:
        for flag in flags:
            self.pop(flag, None)

    def words(self) -> list[str]:
        return [word for flag, values in self.items() for word in (flag, *values)]

    def overridden(self, others: "Flags") -> "Flags":
        """As in Megatron's parser, the last flag for a setting holds."""
        settings = {_setting(flag) for flag in others}
        return Flags({f: v for f, v in self.items() if _setting(f) not in settings} | others)


@dataclass
class Job:
    flags: Flags = field(default_factory=Flags)
    environment: dict[str, str] = field(default_factory=dict)
    world_size: int | None = None
    """0 where a launcher starts ranks, and the file does not tell how many."""
    script: str = ""
    """The name of the Python file that it runs."""
    unchecked: dict[str, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "Job":
        """Variables, in capitals, may stand among the flags."""
        variables = dict(word.split("=", 1) for word in words if ASSIGNMENT.match(word))
        return cls(parse_flags(word for word in words if not ASSIGNMENT.match(word)), variables)

    @classmethod
    def from_text(cls, text: str) -> "Job":
        return cls.from_words(split(text))

    def parts(self) -> dict[str, str]:
        """Return each variable and flag as a shell would take it, by its name."""
        variables = {k: f"{k}={shlex.quote(v)}" for k, v in self.environment.items()}
        return variables | {flag: shlex.join([flag, *words]) for flag, words in self.flags.items()}

    def __str__(self) -> str:
        return " ".join(self.parts().values())


def split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise UsageError(f"{as_written(text)!r} is no list of flags: {error}.") from None


def spelling(name: str) -> str:
    """Return the flag for a name with dashes or underscores. A fork's stays as it is."""
    dashed = "--" + name.removeprefix("--").replace("_", "-")
    return (
        name if name.startswith("--") and (name in options() or dashed not in options()) else dashed
    )


def parse_flags(words: Iterable[str]) -> Flags:
    """A flag that a script may or may not reach gets that condition's mark for its value."""
    flags, flag = Flags(), ""
    for word in _separated(words):
        if bare(word).startswith("--"):
            name, equals, value = word.partition("=")
            for unknown in unknowns(name):
                if not unknown.is_condition:
                    raise UsageError(unknown.explain("a flag's name", "write it into the file"))
            flag = spelling(bare(name))
            values = [value] * bool(equals) + [unknown.mark for unknown in unknowns(name)]
            flags = flags.overridden(Flags({flag: tuple(values)}))
        elif flag and _takes_another(flag, flags[flag], word):
            flags[flag] += (_unquoted(word),)
        else:
            raise UsageError(_stray(word, flag))
    return flags


def _separated(words: Iterable[str]) -> Iterable[str]:
    """People quote a flag together with its value, and a stray backslash leaves a blank word."""
    for word in words:
        if re.match(r"\s*--[^\s=]+\s", word):
            yield from split(word)
        elif word.strip():
            yield word.strip()


def _takes_another(flag: str, values: Words, word: str) -> bool:
    found, option = unknowns(word), options().get(flag)
    if any(unknown.is_condition for unknown in found) and bare(word):
        return True
    count = sum(bool(bare(v)) or not all(u.is_condition for u in unknowns(v)) for v in values)
    if option and not option.is_list and not flag.endswith(_SPLIT_BY_MISTAKE):
        return not option.is_switch and count < int(option.takes)
    may_be_flags = not bare(word) and any(_HOLDS_FLAGS.search(u.source) for u in found)
    return not (may_be_flags and (count or not option)) and not word.startswith(
        ("\u2013", "\u2014")
    )


def _stray(word: str, flag: str) -> str:
    if not bare(word):
        [unknown, *_] = unknowns(word)
        empty = f", as in `{unknown.variable}=` for none" * bool(unknown.variable)
        return unknown.explain("the list of flags", f"write them into the file{empty}")
    after = f" after {flag}" if flag else ""
    return (
        f"{as_written(word)!r}{after} is neither a flag nor a value that one takes. Remove it, or "
        "begin it with two plain hyphens."
    )


def _unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word


def _setting(flag: str) -> str:
    return options()[flag].setting if flag in options() else flag
