"""Mutants of a Python file: each has one node changed, inside a function."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

_OPPOSITES: dict[type, type] = {
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.FloorDiv: ast.Mult,
}
_SHOWN = 70


class Mutant(NamedTuple):
    """One change to a file: a syntax node, and the source text that replaces it."""

    node: ast.expr | ast.stmt
    replacement: str

    @property
    def name(self) -> str:
        """The place and the change, as harmless_mutants.txt lists them."""
        old = " ".join(ast.unparse(self.node).split())
        place = f"{self.node.lineno}:{self.node.col_offset}"
        return f"{place} {old[:_SHOWN]} -> {self.replacement[:_SHOWN]}"

    def applied(self, content: bytes) -> bytes:
        """Return the file's content with the change made."""
        node, lines = self.node, content.splitlines(keepends=True)
        start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
        end = sum(map(len, lines[: (node.end_lineno or 0) - 1])) + (node.end_col_offset or 0)
        new = f"({self.replacement})" if isinstance(node, ast.expr) else self.replacement
        return content[:start] + new.encode() + content[end:]


def mutants(content: bytes) -> list[Mutant]:
    """Return every mutant of the file's top-level functions."""
    functions = (node for node in ast.parse(content).body if isinstance(node, ast.FunctionDef))
    nodes = (node for function in functions for part in function.body for node in _code(part))
    return [mutant for node in nodes for mutant in _of(node)]


def _code(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a node and its descendants, except for docstrings and `raise` statements."""
    if isinstance(node, ast.Raise) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    ):
        return
    yield node
    for child in ast.iter_child_nodes(node):
        yield from _code(child)


def _of(node: ast.AST) -> Iterator[Mutant]:
    match node:
        case ast.Compare(left, [sign], right) if type(sign) in _OPPOSITES:
            new: ast.expr = ast.Compare(left, [_OPPOSITES[type(sign)]()], right)
            yield Mutant(node, ast.unparse(new))
        case ast.BoolOp(sign, operands):
            yield Mutant(node, ast.unparse(ast.BoolOp(_OPPOSITES[type(sign)](), operands)))
        case ast.BinOp(left, sign, right) if type(sign) in _OPPOSITES:
            yield Mutant(node, ast.unparse(ast.BinOp(left, _OPPOSITES[type(sign)](), right)))
        case ast.Constant(bool(flag)):
            yield Mutant(node, str(not flag))
        case ast.Constant(int(number)):
            yield Mutant(node, str(number + 1))
        case ast.Call(ast.Name("reversed" | "sorted" | "abs" | "ceil"), [inner]):
            yield Mutant(node, ast.unparse(inner))
        case ast.If(test) | ast.IfExp(test) if not isinstance(test, ast.Compare):
            yield Mutant(test, f"not ({ast.unparse(test)})")
        case ast.Expr() | ast.Assign() | ast.AugAssign() | ast.Continue() | ast.Break():
            yield Mutant(node, "pass")
