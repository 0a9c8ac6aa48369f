"""A Megatron job's flags and environment variables, and how a command line is parsed into them."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from ....core.errors import UsageError
from .options import options
from .unknown import Doubt, as_written, bare, unknowns, unset_in, without_unset

Words = tuple[str, ...]
GIVE_WORLD_SIZE = "give the job's total number of ranks as --world-size N"
ASSIGNMENT = re.compile(r"[A-Z_][A-Z0-9_]*=")
_SPLIT_BY_MISTAKE = ("-size-schedule", "--split", "-path", "-exp-name")
"""Endings of flags whose one value often has unquoted spaces. A fitted job drops all of them."""
_NAMES_A_VALUE = re.compile(r"-(path|dir|file|name|id|key|token)$")
"""Endings by which a flag that only a fork has is known to take a value."""


class Flags(dict[str, Words]):
    """Maps each flag to the words that follow it. The getters fall back on Megatron's defaults."""

    def text(self, flag: str) -> str:
        """Return a flag's words joined by spaces, or an empty string if it has no value.

        A flag that this Megatron lacks has no default.
        """
        default = options()[flag].default if flag in options() else None
        return " ".join(self[flag]) if flag in self else "" if default is None else str(default)

    def number(self, flag: str, unset: int = 0) -> int:
        """Return a flag's integer value, or `unset` if it has neither a value nor a default."""
        text = self.text(flag)
        if text and not re.fullmatch(r"\d[\d_]{0,17}", text):
            raise UsageError(f"{flag} is {text!r}. Megatron takes a whole number there.")
        return int(text.replace("_", "")) if text else unset

    def fraction(self, flag: str) -> float:
        """Return a flag's value as a float, or 0 if it has neither a value nor a default."""
        try:
            return float((text := self.text(flag)) or 0)
        except ValueError:
            raise UsageError(f"{flag} is {text!r}. Megatron takes a number there.") from None

    def put(self, flag: str, *values: object) -> None:
        """Set a flag to these values. A switch takes none."""
        self[flag] = tuple(map(str, values))

    def remove(self, *flags: str) -> None:
        """Remove those of these flags that are present."""
        for flag in flags:
            self.pop(flag, None)

    def words(self) -> list[str]:
        """Return the flags as command-line arguments."""
        return [word for flag, values in self.items() for word in (flag, *values)]

    def overridden(self, others: "Flags") -> "Flags":
        """Return these flags with `others` added.

        As in Megatron's parser, a later flag replaces any earlier flag for the same setting.
        """
        settings = {_setting(flag) for flag in others}
        return Flags({f: v for f, v in self.items() if _setting(f) not in settings} | others)


@dataclass
class Job:
    """A Megatron training run: its flags, its environment, and what is known of its launch."""

    flags: Flags = field(default_factory=Flags)
    environment: dict[str, str] = field(default_factory=dict)
    world_size: int | None = None
    """The number of ranks, if the job has a launcher that tells."""
    unknown_ranks: str = ""
    """The error message, if the job has a launcher whose number of ranks is unknown."""
    script: str = ""
    """The name of the Python file that the job runs."""
    unchecked: dict[str, str] = field(default_factory=dict)
    """Each flag or setting that the check leaves out, with the reason."""
    remarks: list[str] = field(default_factory=list)
    """Sentences that tell the user what was assumed about the job."""

    @classmethod
    def from_words(cls, words: Sequence[str]) -> "Job":
        """Parse command-line arguments. Words such as `NVTE_FUSED_ATTN=0` set variables."""
        variables = dict(word.split("=", 1) for word in words if ASSIGNMENT.match(word))
        return cls(parse_flags(word for word in words if not ASSIGNMENT.match(word)), variables)

    @classmethod
    def from_text(cls, text: str) -> "Job":
        """Parse a command line that is quoted as for a shell."""
        return cls.from_words(split(text))

    def parts(self) -> dict[str, str]:
        """Return each variable and flag, quoted for a shell and keyed by its name."""
        variables = {k: f"{k}={shlex.quote(v)}" for k, v in self.environment.items()}
        return variables | {flag: shlex.join([flag, *words]) for flag, words in self.flags.items()}

    def __str__(self) -> str:
        return " ".join(self.parts().values())


def split(text: str) -> list[str]:
    """Split text into words as a shell would, without expanding anything."""
    try:
        return list(_words_of(text))
    except ValueError as error:
        raise UsageError(
            f"{as_written(text)!r} cannot be read as a list of flags: {error}."
        ) from None


@lru_cache(maxsize=4096)  # Planning a grid splits the same flags thousands of times.
def _words_of(text: str) -> tuple[str, ...]:
    return tuple(shlex.split(text))


def spelling(name: str) -> str:
    """Return Megatron's flag for a name, such as `--num-layers` for `num_layers`.

    A flag that Megatron does not know is returned unchanged, because a fork may spell it that way.
    """
    dashed = "--" + name.removeprefix("--").replace("_", "-")
    return (
        name if name.startswith("--") and (name in options() or dashed not in options()) else dashed
    )


def parse_flags(words: Iterable[str]) -> Flags:
    """Group command-line arguments into flags and their values.

    If a script passes a flag only under a condition that cannot be decided, the condition's mark
    (see `unknown.py`) is added to the flag's values.
    """
    groups: list[tuple[str, list[str]]] = [("", [])]
    for word in _separated(words):
        if bare(word).startswith("--"):
            name, equals, value = word.partition("=")
            groups.append((name, [value] if equals else []))
        else:
            groups[-1][1].append(word)
    by_setting: dict[str, tuple[str, Words]] = {}
    open_list = ""  # The latest flag that is certainly passed, if it takes any number of values.
    for name, following in groups:
        flag = spelling(bare(name)) if name else ""
        values = _values(flag, name, following)
        if not (conditions := unknowns(name)):
            open_list = flag if flag in options() and options()[flag].is_list else ""
        elif open_list and _has_other_values(flag, following):
            listed, earlier = by_setting[_setting(open_list)]
            by_setting[_setting(open_list)] = listed, (*earlier, conditions[0].mark)
        if flag:  # As in Megatron's parser, a later flag replaces an earlier one.
            by_setting.pop(_setting(flag), None)
            by_setting[_setting(flag)] = flag, values
    return Flags(by_setting.values())


def _has_other_values(flag: str, following: list[str]) -> bool:
    """Return whether a conditional flag is followed by words that may be there without it."""
    words, option = list(filter(bare, following)), options().get(flag)
    is_beyond = option and not option.is_list and len(words) > (not option.is_switch)
    return bool(is_beyond) or not all(map(unknowns, words))


def _values(flag: str, name: str, following: list[str]) -> Words:
    """Return a flag's values. `name` is the flag as the script made it, with any marks."""
    for unknown in unknowns(name):
        if not unknown.is_condition:
            raise UsageError(unknown.explain("a flag's name", "write it into the file"))
    values = [unknown.mark for unknown in unknowns(name)]
    unset, count = unset_in(name), 0
    for word in following:
        if not bare(word) and all(unknown.is_condition for unknown in unknowns(word)):
            unset += unset_in(word)  # The word is empty.
            continue
        if not flag or not _takes_another(flag, count, word):
            raise UsageError(_stray(word, flag))
        # A number that is 0 because a variable is unset is as good as missing.
        blamed = unset_in(word) if bare(word) == "0" else []
        values.append(blamed[0].as_value().mark if blamed else _unquoted(without_unset(word)))
        count += 1
    if unset and not count and flag in options() and not options()[flag].is_switch:
        values.append(unset[0].as_value().mark)
    return tuple(values)


def _separated(words: Iterable[str]) -> Iterable[str]:
    """Yield the words, with two common mistakes corrected.

    A flag that is quoted together with its value is split, and the blank word that a stray
    backslash leaves is dropped.
    """
    for word in words:
        if re.match(r"\s*--[^\s=]+\s", bare(word)):
            yield from split(word)
        elif word.strip():
            yield word.strip()


def _takes_another(flag: str, count: int, word: str) -> bool:
    """Return whether `word` is a further value of a flag that already has `count` values."""
    found, option = unknowns(word), options().get(flag)
    if any(unknown.is_condition for unknown in found) and bare(word):
        return True
    if not bare(word) and any(unknown.kind is Doubt.WORDS for unknown in found):
        # The words could be flags, unless they stand where a value must.
        needs_value = not option.is_switch if option else _NAMES_A_VALUE.search(flag)
        return bool(needs_value) and not count
    if option and not option.is_list and not flag.endswith(_SPLIT_BY_MISTAKE):
        return not option.is_switch and count < int(option.takes)
    return not word.startswith(("\u2013", "\u2014"))


def _stray(word: str, flag: str) -> str:
    """Return the error message for a word that is neither a flag nor the value of one."""
    if not bare(word):
        unknown = min(unknowns(word), key=lambda unknown: unknown.is_condition)
        return unknown.explain("the list of flags", "write the flags into the file")
    after = f" after {flag}" if flag else ""
    return (
        f"{as_written(word)!r}{after} is neither a flag nor the value of a flag. Remove it, or "
        "begin it with two plain hyphens."
    )


def _unquoted(word: str) -> str:
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word


def _setting(flag: str) -> str:
    return options()[flag].setting if flag in options() else flag
