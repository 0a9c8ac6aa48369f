"""Expands `$NAME` and `${...}`."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..unknown import Doubt, Unknown, as_text, uncounted, unknowns
from .arithmetic import integer
from .context import ShellContext
from .patterns import glob_pattern, replaced, replacing_steps
from .state import ARGUMENTS, ShellVariable, Truth, conditional, negated
from .store import Undetermined
from .syntax import Expansion, Word, literal
from .variables import assign, counted, find, unset_mark
from .word_parser import NAME

_CASES: dict[str, Callable[[str], str]] = {
    ",,": str.lower,
    "^^": str.upper,
    ",": lambda text: text[:1].lower() + text[1:],
    "^": lambda text: text[:1].upper() + text[1:],
}
_LONGEST_SEARCHED = 500  # In characters. A pattern is tried on every substring, which is slow.


class Piece(NamedTuple):
    """A part of an expanded word, before word splitting."""

    text: str
    quoted: bool = False
    splits: bool = False
    """Whether whitespace in the text separates words."""
    is_element: bool = False
    """Whether it is one of the elements that `${array[@]}` gives."""
    starts_word: bool = False
    """Whether it is such an element, and not the first."""


def unsplit(pieces: Iterable[Piece]) -> str:
    """Return the pieces as one text, with a space between the elements of an array."""
    return "".join(" " * piece.starts_word + piece.text for piece in pieces)


Expand = Callable[[Word, bool], list[Piece]]
"""Expands an operand, given whether it is within double quotes."""


def expand_parameter(
    shell: ShellContext, node: Expansion, quoted: bool, expand: Expand
) -> list[Piece]:
    """Return what a parameter expands to, or raise `Undetermined`."""
    return _Parameter(shell, node, quoted, expand).pieces()


class _Parameter:
    """One expansion of one parameter."""

    def __init__(self, shell: ShellContext, node: Expansion, quoted: bool, expand: Expand) -> None:
        self._shell, self._node, self._quoted, self._expand = shell, node, quoted, expand
        self._name = node.name
        self._all = node.name if node.name in ("@", "*") else literal(node.subscript)
        self._all = self._all if self._all in ("@", "*") else None
        """`@` or `*`, if the expansion is of all elements."""

    def pieces(self) -> list[Piece]:
        node = self._node
        values = self._indirect() if node.prefix == "!" else self._values()
        if node.operator.lstrip(":") in ("-", "=", "+", "?"):
            return self._with_default(values)
        if not values and not self._all:
            nothing = unset_mark(self._shell, self._name, node.at)
            return self._as_pieces([f"0{nothing}" if node.prefix == "#" else nothing])
        if node.prefix == "#":
            size = len(counted(values) if self._all else self._plain(values[0]))
            return [Piece(str(size), self._quoted)]
        return self._as_pieces(self._modified(values) if node.operator else values)

    def _as_pieces(self, values: Sequence[str]) -> list[Piece]:
        quoted = self._quoted
        if not self._all:
            return [Piece(text, quoted, not quoted) for text in values]
        if self._all == "*" or not quoted:
            if not self._shell.has_usual_ifs():
                if not (quoted and self._all == "*"):
                    raise self._unsupported()
                separator = self._shell.known(self._shell.text_of("IFS"))[:1]
                return [Piece(separator.join(counted(values)), quoted)]
            return [Piece(as_text(" ".join(values)), quoted, not quoted)]
        return [Piece(text, True, False, True, n > 0) for n, text in enumerate(values)]

    def _unsupported(self) -> Undetermined:
        return Undetermined(self._shell.unsupported(self._node.at))

    def _text(self, word: Word) -> str:
        return unsplit(self._expand(word, True))

    def _plain(self, text: str) -> str:
        """Return known text in which each character is one byte, whatever the locale."""
        if not (text := self._shell.known(text, is_decision=False)).isascii():
            raise self._unsupported()
        return text

    def _values(self) -> Sequence[str]:
        """Return the selected elements. There are none if the parameter is not set."""
        shell, name, at = self._shell, self._name, self._node.at
        if name == "#":
            if not shell.arguments and not shell.scopes:
                shell.note_unset(Unknown(at.place, "$1", "1", Doubt.UNSET, "was not given").mark)
            return [str(len(counted(shell.arguments)))]
        if name == "-" and shell.text_of("0") != "bash":  # A script's options, as .bashrc tests.
            return [
                "".join(
                    c for c in "aefhmuvxBET" if c in "hB" or shell.known(shell.text_of(f"-{c}"))
                )
            ]
        if name == "?":
            status = shell.status or shell.unknown(at)  # Only success has a known number.
            return ["0" if status is True else status.marked(Doubt.WORD)]
        variable, key = shell.get(ARGUMENTS if name in ("@", "*") else name, at), 0
        if self._all:
            if variable and variable.keys and variable.keys[1:] and self._node.prefix != "#":
                raise self._unsupported()  # The order is that of bash's hash table.
            return variable.elements if variable else []
        if name.isdecimal() and int(name):
            variable, key = shell.get(ARGUMENTS), int(name) - 1
        found = find(variable, key if self._node.subscript is None else self._key(variable))
        return [] if found is None else [found]

    def _key(self, variable: ShellVariable | None) -> int | str:
        text = self._text(self._node.subscript or ())
        if variable and variable.keys is not None:
            return self._shell.known(text)
        index = integer(self._shell, text, self._node.at)
        if index < 0 and not (variable and variable.is_array):
            raise self._unsupported()
        return index

    def _indirect(self) -> Sequence[str]:
        values = self._values()
        if self._all:
            if self._node.operator or self._name in ("@", "*"):
                raise self._unsupported()
            keys = (self._shell.get(self._name) or ShellVariable()).keys
            return keys or list(map(str, range(len(counted(values)))))
        self._name = self._shell.known("".join(values))
        if self._node.subscript is not None or not re.fullmatch(rf"{NAME}|[1-9]\d?", self._name):
            raise self._unsupported()
        return self._values()

    def _with_default(self, values: Sequence[str]) -> list[Piece]:
        shell, node, text = self._shell, self._node, " ".join(values)
        is_there: Truth = bool(values)
        if values and (node.operator[0] == ":" or unknowns(text)):
            is_there = shell.is_filled(text, is_decision=False)
        sign, operand = node.operator[-1], list[Piece]()
        if self._all and (sign == "=" or (values and not text.strip())):
            raise self._unsupported()
        if sign == "?":
            if is_there is not False:
                return self._as_pieces(values)
            # The script stops without this variable, so the real job has it.
            cause = "the script requires"
            required = Unknown(node.at.place, f"${self._name}", self._name, Doubt.TEXT, cause).mark
            if self._name.isidentifier() and node.subscript is None:
                assign(shell, self._name, required)
            return self._as_pieces([required])

        def use_operand() -> Truth:
            pieces = self._expand(node.operands[0], self._quoted)
            if sign == "=":
                if node.subscript is not None or not self._name.isidentifier():
                    raise shell.refusal(at=node.at)
                whole = unsplit(pieces)
                assign(shell, self._name, whole)
                pieces = self._as_pieces([whole])
            operand.extend(piece._replace(splits=not piece.quoted) for piece in pieces)
            return True

        is_used = is_there if sign == "+" else negated(is_there)
        shell.branch(is_used, use_operand)
        if is_used is True:
            return operand or [Piece("", self._quoted, is_element=True)]
        if sign == "+":
            mark = "" if is_used is False else is_used.marked(Doubt.CONDITION)
            return [p._replace(text=conditional(p.text, mark)) for p in operand if p.text]
        if is_used is not False and any(piece.text for piece in operand) and uncounted(text):
            raise Undetermined(is_used)
        return self._as_pieces(values)

    def _modified(self, values: Sequence[str]) -> Sequence[str]:
        """Apply an operator that changes case, takes a slice, or removes or replaces a pattern."""
        shell, operator, operands = self._shell, self._node.operator, self._node.operands
        if operator == ":":
            return self._slice(values)
        texts = [self._plain(value) for value in (counted(values) if self._all else values)]
        if operator in _CASES:
            return list(map(_CASES[operator], texts))
        pieces = [(self._plain(p.text), p.quoted) for p in self._expand(operands[0], False)]
        new = "".join(p.text for word in operands[1:] for p in self._expand(word, False))
        old, pattern = "".join(text for text, _ in pieces), glob_pattern(pieces)
        is_search = operator in ("/", "//")
        if pattern is None or re.search(r"[&\\]", new) or (is_search and old[:1] in ("#", "%")):
            raise self._unsupported()
        if is_search and old and not re.search(r"[*?\[]", old):
            shell.check_size([new] * sum(text.count(old) for text in texts))
            return [text.replace(old, new, 1 if operator == "/" else -1) for text in texts]
        if is_search and any(not 0 < len(text) <= _LONGEST_SEARCHED for text in texts):
            raise self._unsupported()
        shell.spend(sum(replacing_steps(text, operator) for text in texts))
        return [replaced(text, operator, pattern, new) for text in texts]

    def _slice(self, values: Sequence[str]) -> Sequence[str]:
        shell, node = self._shell, self._node
        start, *length = (integer(shell, self._text(word), node.at) for word in node.operands)
        is_negative = bool(length and length[0] < 0)
        if not self._all:
            text = self._plain(values[0])
            if start < -len(text) or start > len(text):
                return [""]
            if is_negative and len(text[start:]) < -length[0]:
                raise shell.refusal("ends before it starts", node.at)
            return [text[start:][: length[0]] if length else text[start:]]
        if self._name in ("@", "*"):
            values = [shell.text_of("0"), *values]
        elif values and not shell.state.variables.get(self._name, ShellVariable()).is_array:
            raise self._unsupported()
        if is_negative:
            raise shell.refusal("has a negative length", node.at)
        counted(values if start < 0 else values[: start + sum(length)])
        if start < -len(values):
            return []
        return values[start:][: length[0]] if length else values[start:]
