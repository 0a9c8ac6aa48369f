"""Lists the statements of a graph.py, and finds those that changed or that concern FP8."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
_DECLARATIONS = (ast.Global, ast.Nonlocal, ast.Try)
_FP8_WORD = re.compile("fp8|fp4|quantiz|recipe|amax|calibrat|(?<!is_)autocast|\\benabled\\b", re.I)


class Statement(NamedTuple):
    """A statement that Python executes. For a compound statement, this is only its header."""

    lines: range
    """The statement's line numbers. The statement counts as run if any of these lines has run."""
    code: str
    """A text for comparing statements: the syntax tree, and the kinds of block that enclose it.

    Comments and layout do not affect the text.
    """
    runs_at_import: bool
    """Whether the statement lies outside every function."""
    raises: bool
    """Whether the statement is a `raise`."""
    concerns_fp8: bool
    """Whether FP8 is named in the statement, an enclosing `if` or function, or the guarded body."""


def statements(content: bytes) -> list[Statement]:
    """Return the executable statements of a Python file, in source order."""
    return list(_within(ast.parse(content), "", True, False))


def changed(
    base: Sequence[Statement], head: Sequence[Statement]
) -> tuple[list[Statement], list[Statement]]:
    """Return the statements that were deleted from `base`, and those that are new in `head`.

    An edited statement counts only as new.
    """
    before, after = ([statement.code for statement in side] for side in (base, head))
    edits = SequenceMatcher(None, before, after, autojunk=False).get_opcodes()
    removed = [s for edit, start, end, _, _ in edits if edit == "delete" for s in base[start:end]]
    return removed, [
        s for edit, _, _, start, end in edits if edit != "equal" for s in head[start:end]
    ]


def changes_fp8(base: bytes, head: bytes) -> bool:
    """Return whether two versions of a file differ in a statement or an argument about FP8."""
    before, after = statements(base), statements(head)
    edited = *changed(before, after)[1], *changed(after, before)[1]
    return any(s.concerns_fp8 for s in edited) or _fp8_arguments(base) != _fp8_arguments(head)


def _within(parent: ast.AST, place: str, at_import: bool, in_fp8: bool) -> Iterator[Statement]:
    """Yield the statements nested in `parent`. `place` names the blocks that enclose `parent`."""
    at_import &= not isinstance(parent, ast.FunctionDef)
    for block in _BLOCKS:
        for node in getattr(parent, block, ()):
            is_fp8_block = in_fp8 or _opens_fp8(node)
            if _is_executed(node):
                parts = _header(node)
                spans = [n for part in parts for n in ast.walk(part) if hasattr(n, "end_lineno")]
                first = min(getattr(n, "lineno", 1 << 30) for n in (node, *spans))
                last = max([first, *(getattr(n, "end_lineno", 0) for n in spans)])
                name = f"{type(node).__name__} {getattr(node, 'name', '')}"
                code = f"{place}/{block} {name} {' '.join(map(ast.dump, parts))}"
                of_fp8 = is_fp8_block or _names_fp8(parts) or _guards_fp8(node)
                raises = isinstance(node, ast.Raise)
                yield Statement(range(first, last + 1), code, at_import, raises, of_fp8)
            yield from _within(node, f"{place}/{block}", at_import, is_fp8_block)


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


def _names_fp8(parts: Iterable[ast.AST]) -> bool:
    """Return whether any of these syntax trees has a name or a string that suggests FP8.

    Parameters and keyword arguments are left to `_fp8_arguments`. Otherwise, adding an unrelated
    parameter to a function that also takes `fp8_recipe` would count as an FP8 change.
    """
    return any(
        any(_FP8_WORD.search(value) for _, value in ast.iter_fields(part) if isinstance(value, str))
        or _names_fp8(ast.iter_child_nodes(part))
        for part in parts
        if not isinstance(part, ast.arguments | ast.keyword)
    )


def _opens_fp8(node: ast.AST) -> bool:
    """Return whether the node is a function whose name, or an `if` whose test, suggests FP8."""
    if isinstance(node, ast.FunctionDef):
        return bool(_FP8_WORD.search(node.name))
    return isinstance(node, ast.If) and _names_fp8([node.test])


def _guards_fp8(node: ast.AST) -> bool:
    """Return whether the node is an `if` whose body has only FP8 statements, and no `raise`."""
    return isinstance(node, ast.If) and all(
        not isinstance(part, ast.Raise) and _names_fp8([part]) for part in node.body
    )


def _fp8_arguments(content: bytes) -> Counter[str]:
    """Count the file's FP8 parameters and keyword arguments, each with its default or value."""
    return Counter(filter(_FP8_WORD.search, _arguments(ast.parse(content))))


def _arguments(tree: ast.AST) -> Iterator[str]:
    """Yield, as text, each keyword argument with its value and each parameter with its default."""
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword):
            yield ast.unparse(node)
        elif isinstance(node, ast.arguments):
            defaults = [None] * (len(node.args) - len(node.defaults)) + node.defaults
            pairs = zip(
                [*node.args, *node.kwonlyargs], [*defaults, *node.kw_defaults], strict=False
            )
            yield from (f"{name.arg}: {value and ast.unparse(value)}" for name, value in pairs)
