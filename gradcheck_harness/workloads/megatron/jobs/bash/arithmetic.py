"""Evaluates bash's 64-bit integer arithmetic, on text whose `$` expansions are already done."""

import operator
import re
from collections.abc import Callable

from ..unknown import marks

_TOKEN = re.compile(r"\w+(?:#\w+)?|\+\+|--|\*\*|<<|>>|[-+*/%<>=!]=|&&|\|\||\S")


def _quotient(a: int, b: int) -> int:
    """Divide and round towards zero, as bash does."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_LOOSEST_FIRST: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << b % 64, ">>": lambda a, b: a >> b % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: a - b * _quotient(a, b)},
    {"**": lambda a, b: pow(a, b, 2**64) if b >= 0 else 1 // 0},
]
_BINARY = {s: (n, f) for n, level in enumerate(_LOOSEST_FIRST) for s, f in level.items()}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}


class _NotComputable(Exception):
    """Raised with an unknown operand's mark, or with an empty string for invalid syntax."""


def calculate(text: str, get: Callable[[str], str], put: Callable[[str, str], None]) -> str:
    """Return an expression's value, or a mark if it is unknown, or "" if it is invalid.

    `get` and `put` read and write the shell's variables.
    """
    try:
        return str(_Calculation(text, get, put).whole())
    except (_NotComputable, ArithmeticError, ValueError, IndexError) as error:
        return str(error) if isinstance(error, _NotComputable) else ""


def assigned_names(text: str) -> list[str]:
    """Return the variables that an expression assigns, or changes with a trailing `++` or `--`."""
    return re.findall(r"([A-Za-z_]\w*)\s*(?:[-+*/%]?=(?!=)|\+\+|--)", text)


class _Calculation:
    """A precedence-climbing parser that evaluates one expression as it reads it."""

    def __init__(self, text: str, get: Callable[[str], str], put: Callable[[str, str], None]):
        if mark := marks(text):
            raise _NotComputable(mark)
        self._tokens, self._get, self._put = [*_TOKEN.findall(text), ""], get, put

    def whole(self) -> int:
        """Evaluate the entire expression."""
        value = self._assignment() if self._tokens[0] else 0
        while self._take(","):
            value = self._assignment()
        if self._tokens[0]:
            raise _NotComputable("")
        return value

    def _take(self, *tokens: str) -> str:
        """Consume and return the next token if it is one of these, or else return no text."""
        return self._tokens.pop(0) if self._tokens[0] in tokens else ""

    def _assignment(self) -> int:
        name, sign = self._tokens[:2]
        if name.isidentifier() and sign in ("=", "+=", "-=", "*=", "/=", "%="):
            del self._tokens[:2]
            value = self._assignment()
            return self._set(
                name, _BINARY[sign[0]][1](self._read(name), value) if sign[1:] else value
            )
        value = self._binary(0)
        if self._take("?"):
            chosen, _, other = self._assignment(), self._take(":"), self._assignment()
            return chosen if value else other
        return value

    def _binary(self, loosest: int) -> int:
        value = self._operand()
        while (found := _BINARY.get(self._tokens[0])) and found[0] >= loosest:
            binds_left = self._tokens.pop(0) != "**"
            value = found[1](value, self._binary(found[0] + binds_left))
            value = (value + 2**63) % 2**64 - 2**63
        return value

    def _operand(self) -> int:
        token = self._tokens.pop(0)
        if token in _UNARY:
            return int(_UNARY[token](self._operand()))
        if token == "(":
            value, _ = self._assignment(), self._take(")")
            return value
        if token in ("++", "--"):
            name = self._tokens.pop(0)
            return self._set(name, self._read(name) + int(f"{token[0]}1"))
        if token.isidentifier():
            value = self._read(token)
            if step := self._take("++", "--"):
                self._set(token, value + int(f"{step[0]}1"))
            return value
        base, _, digits = token.rpartition("#")
        return int(digits, int(base or (16 if "x" in digits else 8 if digits[0] == "0" else 10)))

    def _read(self, name: str) -> int:
        return _Calculation(self._get(name), self._get, self._put).whole()

    def _set(self, name: str, value: int) -> int:
        self._put(name, str(value))
        return value
