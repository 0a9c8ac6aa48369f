"""The state of a shell, and how the states from the two sides of an undecided condition merge."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from ..unknown import MARK_END, Doubt, Unknown, bare, uncounted, unknowns
from .syntax import FunctionDefinition

Truth = bool | Unknown
ARGUMENTS = "@"


def negated(truth: Truth) -> Truth:
    """Return the logical NOT. An unknown stays unknown."""
    return not truth if isinstance(truth, bool) else truth


def both(first: Truth, second: Truth) -> Truth:
    """Return the logical AND. One false side decides it, even if the other side is unknown."""
    return False if first is False or second is False else second if first is True else first


def any_of(first: Truth, second: Truth) -> Truth:
    """Return the logical OR. One true side decides it, even if the other side is unknown."""
    return negated(both(negated(first), negated(second)))


@dataclass(frozen=True)
class ShellVariable:
    """A variable's value and attributes."""

    elements: tuple[str, ...] = ()
    """A plain variable has one element, and an unset variable has none."""
    is_array: bool = False
    keys: tuple[str, ...] | None = None
    """For an associative array, the key of each element."""
    exported: Truth = False
    inherited: bool = False
    """True if it comes from the user's environment, and the script has left it alone."""
    is_readonly: bool = False
    converted_by: Unknown | None = None
    """A declaration such as `declare -i`, which makes every later value unknown."""

    def lost(self, unknown: Unknown) -> "ShellVariable":
        """Return this variable with an unknown value, and an unknown number of elements."""
        keys = None if self.keys is None else (unknown.mark,)
        return replace(self, elements=(unknown.marked(Doubt.WORDS),), keys=keys, inherited=False)


def scalar(text: str) -> ShellVariable:
    """Return a plain variable with this value."""
    return ShellVariable((text,))


@dataclass
class ShellState:
    """Everything that a script can change, at one point in the script."""

    variables: dict[str, ShellVariable] = field(default_factory=dict)
    """The variables, and all else that merges as they do, under keys that are not valid names.

    `@` holds the arguments, `-e` an option, `>PATH` the text written to a file or a pipe, and
    `2 NAME` the variable that a local one hides in a function at depth 2.
    """
    functions: dict[str, FunctionDefinition | Unknown] = field(default_factory=dict)
    unread: Unknown | None = None
    """Code that could not be read, and that may therefore have set any variable."""

    def copy(self) -> "ShellState":
        """Return a copy that can be changed without affecting this state."""
        return ShellState(self.variables.copy(), self.functions.copy(), self.unread)


def either(
    key: str, ours: ShellVariable | None, theirs: ShellVariable | None, condition: Unknown
) -> ShellVariable:
    """Return a variable that has one of two values. The words that differ get a mark."""
    if " " in key and not key.startswith(">") and not (ours and theirs):
        return ShellVariable().lost(condition)  # The variable is local on only one side.
    ours, theirs = ours or ShellVariable(), theirs or ShellVariable()
    mark = condition.marked(Doubt.CONDITION)
    merged = ShellVariable(
        ours.elements,
        ours.is_array or theirs.is_array,
        theirs.keys if ours.keys is None else ours.keys,
        ours.exported if ours.exported == theirs.exported else condition,
        converted_by=ours.converted_by or theirs.converted_by,
    )
    if (ours.elements, ours.keys) == (theirs.elements, theirs.keys):
        return merged
    if merged.keys is not None:
        return merged.lost(condition)
    if merged.is_array:
        start, first, second, end = _split_at_differences(ours.elements, theirs.elements)
        differing = (conditional(text, mark) for text in (*first, *second))
        return replace(merged, elements=(*start, *differing, *end))
    text = _either_text("".join(ours.elements), "".join(theirs.elements), mark)
    return replace(merged, elements=(text,))


def _either_text(ours: str, theirs: str, mark: str) -> str:
    shorter, longer = sorted((ours, theirs), key=len)
    if longer.startswith(shorter) and longer[len(shorter) :][:1].isspace():
        return shorter + conditional(longer[len(shorter) :], mark)  # The usual case, made fast.
    parts = _split_at_differences(*(re.findall(r"\s+|\S+", text) for text in (ours, theirs)))
    start, first, second, end = map("".join, parts)
    gap = " " if end and not (first + second)[-1:].isspace() else ""
    return start + conditional(" ".join(filter(None, (first, second))), mark) + gap + end


def _split_at_differences(ours: Sequence[str], theirs: Sequence[str]) -> list[Sequence[str]]:
    """Return the common start, the two middles that differ, and the common end.

    Each value stays with its flag: the end begins with a flag, and a middle that begins with a
    value comes first.
    """
    most = min(len(ours), len(theirs))
    start = most
    if ours[:most] != theirs[:most]:
        start = next(n for n in range(most) if ours[n] != theirs[n])
    end = next((n for n in range(most - start) if ours[-1 - n] != theirs[-1 - n]), most - start)
    while end and not ours[-end].startswith("--"):
        end -= 1
    middles = [words[start : len(words) - end] for words in (ours, theirs)]
    middles.sort(key=lambda words: bare("".join(words)).lstrip().startswith("--"))
    return [ours[:start], *middles, ours[len(ours) - end :]]


def conditional(text: str, mark: str) -> str:
    """Return the text with a condition's mark on each word, or on its own if there is no word."""

    def marked(match: re.Match[str]) -> str:
        return match[0] if any(u.is_condition for u in unknowns(match[0])) else match[0] + mark

    return re.sub(r"\S+", marked, text) if text.strip() else f"{text}{mark}{text[-1:]}"


def before_joining(text: str, following: str) -> str:
    """Return a value that more text is joined to, with a mark on each word that this may extend.

    If the value's last words are conditional, the word before them may be the last.
    """
    if not (text.endswith(MARK_END) and re.match(r"[\w*?./-]", following)):
        return text
    words, mark = re.split(r"(\s+)", text), ""
    for index in range(len(words) - 1, -1, -2):
        if not (found := [unknown for unknown in unknowns(words[index]) if unknown.is_condition]):
            words[index] += mark if words[index] else ""
            break
        mark = found[0].mark
    return "".join(words)


def outline(variable: ShellVariable | None) -> object:
    """Return what a further turn of a loop could still change about a variable that matters.

    That is the value, while it is known. After that, it is the set of flags that it may hold.
    """
    if variable is None or not any(map(unknowns, variable.elements)):
        return variable
    words = list(chain.from_iterable(map(str.split, variable.elements)))
    flags = {bare(word) for word in words if bare(word).startswith("--")}
    return flags, any(not bare(word) and uncounted(word) for word in words), variable.exported
