"""Lists the statements of a Python file, and finds those that differ between two versions."""

import ast
import warnings
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

LOADED = 0
"""The line number that stands for a file having been imported."""
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
_DECLARATIONS = (ast.Global, ast.Nonlocal, ast.Try)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class Statement(NamedTuple):
    """A statement that Python executes. For a compound statement, this is only its header."""

    lines: range
    witnesses: range
    """The statement counts as run if any of these lines has run.

    They are usually its own lines. For a function's header they are those of the body, because a
    signature matters only in a call. For other statements outside functions, there is `LOADED`.
    """
    code: str
    """A text for comparing statements: the syntax tree, and the kinds of block that enclose it.

    Comments and layout do not affect the text.
    """
    raises: bool
    """Whether the statement is a `raise`."""


def statements(content: bytes, path: str = "") -> Iterator[Statement]:
    """Parse a Python file at once, and return its executable statements in source order."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # An invalid escape in a docstring is not our concern.
        return _within(ast.parse(content, path), "", True)


def changed(
    base: Sequence[Statement], head: Sequence[Statement]
) -> tuple[list[Statement], list[Statement]]:
    """Return the statements that were deleted from `base`, and those that are new in `head`.

    An edited statement counts only as new, unless fewer statements have taken the place of more.
    """
    before, after = ([statement.code for statement in side] for side in (base, head))
    edits = SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    shortened = (
        base[start:end] for _, start, end, first, last in edits if end - start > last - first
    )
    removed = [statement for run in shortened for statement in run]
    return removed, [
        s for edit, _, _, start, end in edits if edit != "equal" for s in head[start:end]
    ]


def _within(parent: ast.AST, place: str, at_import: bool) -> Iterator[Statement]:
    """Yield the statements nested in `parent`. `place` names the blocks that enclose `parent`."""
    at_import &= not isinstance(parent, _FUNCTIONS)
    for block in _BLOCKS:
        for node in getattr(parent, block, ()):
            inner = list(_within(node, f"{place}/{block}", at_import))
            if _is_executed(node):
                parts = _header(node)
                spans = [n for part in parts for n in ast.walk(part) if hasattr(n, "end_lineno")]
                first = min(getattr(n, "lineno", 1 << 30) for n in (node, *spans))
                last = max([first, *(getattr(n, "end_lineno", 0) for n in spans)])
                name = f"{type(node).__name__} {getattr(node, 'name', '')}"
                code = (
                    f"{place}/{block} {name} {' '.join(map(ast.dump, [*parts, *_declared(node)]))}"
                )
                lines = range(first, last + 1)
                witnesses = range(LOADED, LOADED + 1) if at_import else lines
                if isinstance(node, _FUNCTIONS) and inner:
                    witnesses = range(inner[0].lines.start, inner[-1].lines.stop)
                yield Statement(lines, witnesses, code, isinstance(node, ast.Raise))
            yield from inner


def _declared(node: ast.AST) -> list[ast.AST]:
    """Return a block's bare annotations, `global` and `nonlocal`, which count with its header."""
    children = (child for block in _BLOCKS for child in getattr(node, block, ()))
    return [c for c in children if not _is_executed(c) and not isinstance(c, ast.Expr | ast.Try)]


def _is_executed(node: ast.AST) -> bool:
    """Return False for docstrings, bare annotations, `global`, `nonlocal` and the line `try:`."""
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_annotation = isinstance(node, ast.AnnAssign) and node.value is None
    return not (is_text or is_annotation or isinstance(node, _DECLARATIONS))


def _header(node: ast.AST) -> list[ast.AST]:
    """Return a simple statement whole, or the parts of a compound statement outside its blocks."""
    if not any(hasattr(node, block) for block in _BLOCKS):
        return [node]
    inner = [child for block in _BLOCKS for child in getattr(node, block, ())]
    return [child for child in ast.iter_child_nodes(node) if child not in inner]
