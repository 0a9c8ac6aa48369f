"""Evaluates bash's 64-bit integer arithmetic, on text whose `$` expansions are already done."""

import operator
import re
from collections import deque
from collections.abc import Callable
from functools import partial

from ..unknown import Doubt, unset_in
from .context import ShellContext
from .state import ShellVariable
from .store import Undetermined
from .syntax import Extent
from .variables import assign, element, lose

_TOKEN = re.compile(r"[\w#]+|\+\+|--|\*\*|(?:<<|>>|[-+*/%<>=!&|^])=|<<|>>|&&|\|\||\S")
_NUMBER = re.compile(r"(?:10#(?P<ten>[0-9]+)|0[xX](?P<hex>[0-9a-fA-F]+)|0[0-7]*|[1-9][0-9]*)")
_ASSIGNED = re.compile(
    r"([A-Za-z_]\w*)(?:\[.*?\])?\s*(?:(?:<<|>>|[-+*/%&|^])?=(?!=)|\+\+|--)|(?:\+\+|--)\s*([A-Za-z_]\w*)"
)
_TOKENS_PER_STEP = 20


def _quotient(a: int, b: int) -> int:
    """Divide and round towards zero, as bash does."""
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a: int, b: int) -> int:
    if b < 0:
        raise ArithmeticError
    return pow(a, b, 2**64)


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
    {"**": _power},
]
_BINARY = {s: (n, f) for n, level in enumerate(_LOOSEST_FIRST) for s, f in level.items()}
_ASSIGNING = ("=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=")
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}


def calculate(shell: ShellContext, text: str, at: Extent) -> str:
    """Return an expression's value, with the marks of the unset variables that counted as zero.

    If the value is unknown, so are the variables that the expression assigns, and `Undetermined` is
    raised. An expression that bash would reject raises an error.
    """
    calculator = _Calculator(shell, at)
    try:
        try:
            value = calculator.evaluate(text)
        except ArithmeticError:
            for unset in calculator.unset:
                raise Undetermined(unset_in(unset)[0].as_value()) from None
            raise shell.refusal("is not valid arithmetic, or divides by zero", at) from None
    except Undetermined as error:
        for name in (match[1] or match[2] for match in _ASSIGNED.finditer(text)):
            if shell.state.variables.get(name, ShellVariable()).is_array or "[" in text:
                lose(shell, name, error.unknown)
            else:
                assign(shell, name, error.unknown.marked(Doubt.WORD))
        raise
    return f"{value}{''.join(calculator.unset[:1])}"


def integer(shell: ShellContext, text: str, at: Extent) -> int:
    """Return the value of an expression that a decision depends on."""
    return int(shell.known(calculate(shell, text, at)))


class _Calculator:
    """A precedence-climbing parser that evaluates an expression as it reads it."""

    def __init__(self, shell: ShellContext, at: Extent) -> None:
        self._shell, self._at = shell, at
        self._tokens: deque[str] = deque()
        self._is_live = True
        """False within the operand that `&&`, `||` or `?:` skips."""
        self.unset: list[str] = []

    def evaluate(self, text: str) -> int:
        self.unset += [unset.mark for unset in unset_in(text)]
        tokens = _TOKEN.findall(self._shell.known(text, is_decision=False))
        self._shell.spend(len(tokens) / _TOKENS_PER_STEP)
        if "[" in tokens or any("#" in token and not _NUMBER.fullmatch(token) for token in tokens):
            raise Undetermined(self._shell.unsupported(self._at))
        outer, self._tokens = self._tokens, deque([*tokens, "", ""])
        value = self._sequence() if tokens else 0
        self._expect("")
        self._tokens = outer
        return value

    def _take(self, *tokens: str) -> str:
        return self._tokens.popleft() if self._tokens[0] in tokens else ""

    def _expect(self, token: str) -> None:
        if self._tokens.popleft() != token:
            raise ArithmeticError

    def _only_if(self, condition: object, parse: Callable[[], int]) -> int:
        was_live, self._is_live = self._is_live, self._is_live and bool(condition)
        value = parse()
        self._is_live = was_live
        return value

    def _sequence(self) -> int:
        value = self._assignment()
        while self._take(","):
            value = self._assignment()
        return value

    def _assignment(self) -> int:
        if not (self._tokens[0].isidentifier() and self._tokens[1] in _ASSIGNING):
            return self._choice()
        name, sign = self._tokens.popleft(), self._tokens.popleft()[:-1]
        if sign:
            return self._set(name, self._apply(sign, self._read(name), self._assignment()))
        return self._set(name, self._assignment())

    def _choice(self) -> int:
        value = self._binary(0)
        if not self._take("?"):
            return value
        chosen = self._only_if(value, self._sequence)
        self._expect(":")
        other = self._only_if(not value, self._choice)
        return chosen if value else other

    def _binary(self, loosest: int) -> int:
        value = self._operand()
        while True:
            self._split_step()
            if (found := _BINARY.get(self._tokens[0])) is None or found[0] < loosest:
                return value
            sign = self._tokens.popleft()
            is_needed = {"&&": value, "||": not value}.get(sign, True)
            right = self._only_if(is_needed, partial(self._binary, found[0] + (sign != "**")))
            value = self._apply(sign, value, right)

    def _split_step(self) -> None:
        """Read `--` as two signs where it changes no variable, as in `1--2`."""
        if self._tokens[0] in ("++", "--") and not self._tokens[1].isidentifier():
            self._tokens.extendleft(self._tokens.popleft())

    def _apply(self, sign: str, left: int, right: int) -> int:
        return _wrapped(_BINARY[sign][1](left, right)) if self._is_live else 0

    def _operand(self) -> int:
        self._split_step()
        token = self._tokens.popleft()
        if token in _UNARY:
            return _wrapped(_UNARY[token](self._operand()))
        if token == "(":
            value = self._sequence()
            self._expect(")")
            return value
        if token in ("++", "--"):
            name = self._tokens.popleft()
            return self._set(name, self._read(name) + int(f"{token[0]}1"))
        if token.isidentifier():
            value = self._read(token)
            if step := self._take("++", "--"):
                self._set(token, value + int(f"{step[0]}1"))
            return value
        if not (number := _NUMBER.fullmatch(token)) or len(token) > 64:
            raise ArithmeticError
        base = 16 if number["hex"] else 8 if token[0] == "0" else 10
        return _wrapped(int(number["ten"] or token, base))

    def _read(self, name: str) -> int:
        return self.evaluate(element(self._shell, name, self._at)) if self._is_live else 0

    def _set(self, name: str, value: int) -> int:
        if self._is_live:
            assign(self._shell, name, f"{_wrapped(value)}{''.join(self.unset[:1])}")
        return _wrapped(value)


def _wrapped(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
