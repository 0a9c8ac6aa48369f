"""Evaluates the tests `[ ]`, `[[ ]]` and `test`, whose result may be true, false or unknown."""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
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
    """Return the logical NOT. An unknown stays unknown."""
    return not truth if isinstance(truth, bool) else truth


def both(first: Truth, second: Truth) -> Truth:
    """Return the logical AND. One false side decides it, even if the other side is unknown."""
    return False if False in (first, second) else second if first is True else first


def any_of(first: Truth, second: Truth) -> Truth:
    """Return the logical OR. One true side decides it, even if the other side is unknown."""
    return negated(both(negated(first), negated(second)))


def matches(text: str, pattern: str) -> Truth:
    """Return whether the text matches a glob pattern, or the unknown that this depends on."""
    return pattern == "*" or next(iter(unknowns(text + pattern)), fnmatchcase(text, pattern))


class Test:
    """Evaluates one test command.

    The operands are parsed again from a flat list, because tree-sitter gives `-a` the wrong
    precedence. When a test for emptiness meets an unset variable, the variable counts as empty, as
    it does in bash, and the shell's `taken_as_unset` records it.
    """

    def __init__(self, shell: Expander, node: Node, operands: list[Node]) -> None:
        self._shell, self._node = shell, node
        self._rest = [leaf for operand in operands for leaf in _leaves(operand)]

    def truth(self) -> Truth:
        """Return the result of the test."""
        truth = self._disjunction() if self._rest else False
        return self._shell.undecided(self._node) if self._rest else truth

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
            return self._shell.undecided(self._node)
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
        # What remains tests a file, and the cluster's files may differ from the local ones.
        return self._shell.undecided(self._node)

    def _is_filled(self, text: str) -> Truth:
        """Return whether the text is not empty."""
        found = unknowns(text)
        if undecided := [u for u in found if u.is_condition or not (u.variable or bare(text))]:
            return undecided[0]
        for unknown in found if not bare(text) else ():
            self._shell.taken_as_unset.setdefault(unknown.variable, unknown.place)
        return bool(bare(text))

    def _compare(self, left: str, sign: str, node: Node) -> Truth:
        right = self._shell.text(node)
        if sign in ("=", "==", "!="):
            if "" in (left, right):
                equal = negated(self._is_filled(left + right))
            elif source(self._node).startswith("[["):  # Only this form matches patterns.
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
            with suppress(re.error):
                return bool(re.search(right, left))
        return self._shell.undecided(self._node)


def _leaves(node: Node) -> Iterator[Node]:
    if node.type in ("binary_expression", "unary_expression", "parenthesized_expression"):
        for child in node.children:
            yield from _leaves(child)
    else:
        yield node
