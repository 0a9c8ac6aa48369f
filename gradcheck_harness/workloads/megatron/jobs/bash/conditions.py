"""Evaluates the tests `[ ]`, `test` and `[[ ]]`, whose result may be true, false or unknown."""

import operator
import os
import re
from collections import deque
from collections.abc import Callable

from ..unknown import Doubt, bare, unknowns
from .arithmetic import integer
from .context import ShellContext
from .folders import local_path
from .patterns import glob_pattern, regex_pattern
from .state import Truth, any_of, both, negated
from .store import Undetermined
from .syntax import Predicate, Word
from .variables import find
from .words import expand_text, pieces_of

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = ("=", "==", "!=", "<", ">", "-nt", "-ot", "-ef", *_NUMERIC)
_UNARY = re.compile(r"-[abcdefghknoprstuvwxzGLNORS]")
_FILE_TESTS = {
    "-e": os.path.exists,
    "-f": os.path.isfile,
    "-r": os.path.isfile,
    "-d": os.path.isdir,
}
_LONGEST_SEARCHED = 200  # In characters, since a regular expression can take polynomial time.


class _Malformed(Exception):
    """`[` rejects its arguments, and so fails."""


def matches(shell: ShellContext, text: str, pattern: Word) -> Truth:
    """Return whether text matches a pattern."""
    pieces = pieces_of(shell, pattern)
    if [(piece.text, piece.quoted) for piece in pieces] == [("*", False)]:
        return True
    try:
        known = [(" " * p.starts_word + shell.known(p.text), p.quoted) for p in pieces]
        if not any(part for part, _ in known):
            return negated(shell.is_filled(text))
        compiled = glob_pattern(known)
        return bool(compiled.match(shell.known(text))) if compiled else shell.unsupported()
    except Undetermined as error:
        return error.unknown


def predicate(shell: ShellContext, node: Predicate) -> Truth:
    """Evaluate one comparison within `[[ ]]`."""
    left, sign = expand_text(shell, node.operands[0]), node.operator
    if not node.operands[1:]:
        return _unary(shell, sign, left)
    if sign in ("=", "==", "!="):
        truth = matches(shell, left, node.operands[1])
        return negated(truth) if sign == "!=" else truth
    if sign == "=~":
        pieces = pieces_of(shell, node.operands[1])
        regex = regex_pattern((shell.known(piece.text), piece.quoted) for piece in pieces)
        if regex is None or len(left := shell.known(left)) > _LONGEST_SEARCHED:
            return shell.unsupported(node.at)
        return bool(regex.search(left))
    right = expand_text(shell, node.operands[1])
    if sign in _NUMERIC:
        return _NUMERIC[sign](integer(shell, left, node.at), integer(shell, right, node.at))
    return shell.unsupported(node.at)


def test(shell: ShellContext, words: list[str]) -> Truth:
    """Evaluate the arguments of `test`, or those of `[` without the closing bracket."""
    for unknown in (unknown for word in words for unknown in unknowns(word)):
        if unknown.kind not in (Doubt.TEXT, Doubt.WORD, Doubt.OPTIONAL_WORD):
            return unknown.as_value()  # Even the number of arguments is unknown.
    try:
        return _by_count(shell, words)
    except _Malformed:
        return False


def _by_count(shell: ShellContext, words: list[str]) -> Truth:
    """Apply POSIX's rules, by which the number of arguments decides what each one means."""
    match words:
        case []:
            return False
        case [text]:
            return shell.is_filled(text)
        case [left, sign, right] if sign in _BINARY:
            return _binary(shell, left, sign, right)
        case [left, "-a" | "-o" as sign, right]:
            return (both if sign == "-a" else any_of)(*map(shell.is_filled, (left, right)))
        case ["!", *rest] if len(rest) <= 3:
            return negated(_by_count(shell, rest))
        case [sign, text] if _UNARY.fullmatch(sign):
            return _unary(shell, sign, text)
        case ["(", *inner, ")"] if len(inner) in (1, 2):
            return _by_count(shell, inner)
    if len(words) > 3:
        truth = _expression(shell, rest_of := deque(words))
        if not rest_of:
            return truth
    shell.known("".join(words))  # An unknown word may be the operator that is missing.
    raise _Malformed


def _expression(shell: ShellContext, rest: deque[str], sign: str = "-o") -> Truth:
    truth = _expression(shell, rest, "-a") if sign == "-o" else _term(shell, rest)
    if rest and rest[0] == sign:
        rest.popleft()
        return (any_of if sign == "-o" else both)(truth, _expression(shell, rest, sign))
    return truth


def _term(shell: ShellContext, rest: deque[str]) -> Truth:
    if not rest:
        raise _Malformed
    first = rest.popleft()
    if first == "!":
        return negated(_term(shell, rest))
    if first == "(":
        truth = _expression(shell, rest)
        if not rest or rest.popleft() != ")":
            raise _Malformed
        return truth
    if len(rest) >= 2 and rest[0] in _BINARY:
        return _binary(shell, first, rest.popleft(), rest.popleft())
    if rest and _UNARY.fullmatch(first):
        return _unary(shell, first, rest.popleft())
    return shell.is_filled(first)


def _binary(shell: ShellContext, left: str, sign: str, right: str) -> Truth:
    try:
        if sign in _NUMERIC:
            numbers = shell.known(left), shell.known(right)
            if not all(re.fullmatch(r"\s*[-+]?[0-9]{1,19}[ \t]*", text) for text in numbers):
                raise _Malformed
            return _NUMERIC[sign](*map(int, numbers))
        if sign not in ("=", "==", "!="):
            return shell.unsupported()
        if "" in (left, right):
            equal = negated(shell.is_filled(left + right))
        else:
            equal = shell.known(left) == shell.known(right)
    except Undetermined as error:
        return error.unknown
    return negated(equal) if sign == "!=" else equal


def _unary(shell: ShellContext, sign: str, text: str) -> Truth:
    if sign in ("-n", "-z"):
        return shell.is_filled(text) if sign == "-n" else negated(shell.is_filled(text))
    if sign == "-v" and (name := shell.known(text)).isidentifier():
        value = find(shell.get(name))
        return value is not None and (not unknowns(value) or shell.is_filled(value))
    if sign in _FILE_TESTS and not unknowns(text):
        if not bare(text):
            return shell.is_filled(text)
        if (path := local_path(shell, text)) and _FILE_TESTS[sign](path):
            return True
    # A file that this machine lacks may still exist on the cluster.
    return shell.unknown()
