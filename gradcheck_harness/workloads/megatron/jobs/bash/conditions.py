"""The tests `[ ]`, `[[ ]]` and `test`, which may be undecided."""

import operator
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase

from tree_sitter import Node

from ..unknown import Unknown, bare, unknowns
from .words import Expander, source

Truth = bool | Unknown
_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = ("=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef", *_COMPARISONS)


def negated(truth: Truth) -> Truth:
    return not truth if isinstance(truth, bool) else truth


def both(first: Truth, second: Truth) -> Truth:
    return False if False in (first, second) else second if first is True else first


def any_of(first: Truth, second: Truth) -> Truth:
    return negated(both(negated(first), negated(second)))


def matches(text: str, pattern: str) -> Truth:
    return pattern == "*" or next(iter(unknowns(text + pattern)), fnmatchcase(text, pattern))


class Test:
    """It reads the operands in a row, since the parser's tree gives `-a` the wrong precedence.

    `as_unset` is told of a variable that an `-n` or `-z` takes to be empty, as bash would.
    """

    def __init__(
        self, shell: Expander, node: Node, operands: list[Node], as_unset: Callable[[Unknown], None]
    ) -> None:
        self._shell, self._node, self._as_unset = shell, node, as_unset
        self._rest = [leaf for operand in operands for leaf in _leaves(operand)]

    def truth(self) -> Truth:
        truth = self._disjunction() if self._rest else False
        return self._undecided() if self._rest else truth

    def _undecided(self) -> Unknown:
        return unknowns(self._shell.unknown(self._node))[0]

    def _take(self, *signs: str) -> str:
        found = self._rest and source(self._rest[0]).lstrip("\\") in signs
        return source(self._rest.pop(0)) if found else ""

    def _disjunction(self) -> Truth:
        truth = self._conjunction()
        while self._take("||", "-o"):
            truth = any_of(truth, self._conjunction())
        return truth

    def _conjunction(self) -> Truth:
        truth = self._term()
        while self._take("&&", "-a"):
            truth = both(truth, self._term())
        return truth

    def _term(self) -> Truth:
        if self._take("!"):
            return negated(self._term())
        if self._take("("):
            truth, _ = self._disjunction(), self._take(")")
            return truth
        if not self._rest:
            return self._undecided()
        first = self._rest.pop(0)
        if (sign := self._take(*_BINARY)) and self._rest:
            return self._compare(self._shell.text(first), sign, self._rest.pop(0))
        if not re.fullmatch(r"-[a-zA-Z]", source(first)) or not self._rest:
            return self._is_filled(self._shell.text(first))
        text = self._shell.text(self._rest.pop(0))
        if source(first) == "-v":
            return text in self._shell.state.variables
        if source(first) in ("-n", "-z"):
            filled = self._is_filled(text)
            return filled if source(first) == "-n" else negated(filled)
        return self._undecided()  # the files of this machine say nothing of the cluster's

    def _is_filled(self, text: str) -> Truth:
        found = unknowns(text)
        if undecided := [u for u in found if u.is_condition or not (u.variable or bare(text))]:
            return undecided[0]
        for unknown in found if not bare(text) else ():
            self._as_unset(unknown)
        return bool(bare(text))

    def _compare(self, left: str, sign: str, node: Node) -> Truth:
        right = self._shell.text(node)
        if sign in ("=", "==", "!="):
            has_patterns = source(self._node).startswith("[[")
            if "" in (left, right):
                equal = negated(self._is_filled(left + right))
            elif has_patterns:
                equal = matches(left, self._shell.pattern(node))
            else:
                equal = next(iter(unknowns(left + right)), left == right)
            return negated(equal) if sign == "!=" else equal
        if sign in _COMPARISONS:
            left, right = (self._shell.arithmetic(text, self._node) for text in (left, right))
        if found := unknowns(left + right):
            return found[0]
        if sign in _COMPARISONS:
            return _COMPARISONS[sign](int(left), int(right))
        if sign == "=~" and re.fullmatch(r"[\w\-^$|().]*(\.\*[\w\-^$|]*)?", right):
            return _searches(right, left, self._undecided())
        return self._undecided()


def _searches(expression: str, text: str, otherwise: Truth) -> Truth:
    try:
        return bool(re.search(expression, text))
    except re.error:
        return otherwise


def _leaves(node: Node) -> Iterator[Node]:
    if node.type in ("binary_expression", "unary_expression", "parenthesized_expression"):
        for child in node.children:
            yield from _leaves(child)
    else:
        yield node
