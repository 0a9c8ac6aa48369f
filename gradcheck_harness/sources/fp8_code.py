"""Recognises the code of a graph.py that concerns FP8, by the names that the code uses."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator

_FP8_WORD = re.compile("fp8|fp4|quantiz|recipe|amax|calibrat|(?<!is_)autocast|\\benabled\\b", re.I)


def names_fp8(parts: Iterable[ast.AST]) -> bool:
    """Return whether any of these syntax trees has a name or a string that suggests FP8.

    Parameters and keyword arguments are ignored, and `fp8_arguments` covers them. Otherwise, adding
    an unrelated parameter to a function that also takes `fp8_recipe` would count as an FP8 change.
    """
    return any(
        any(_FP8_WORD.search(value) for _, value in ast.iter_fields(part) if isinstance(value, str))
        or names_fp8(ast.iter_child_nodes(part))
        for part in parts
        if not isinstance(part, ast.arguments | ast.keyword)
    )


def opens_fp8(node: ast.AST) -> bool:
    """Return whether the node is a function whose name, or an `if` whose test, suggests FP8."""
    if isinstance(node, ast.FunctionDef):
        return bool(_FP8_WORD.search(node.name))
    return isinstance(node, ast.If) and names_fp8([node.test])


def guards_fp8(node: ast.AST) -> bool:
    """Return whether the node is an `if` whose body has only FP8 statements, and no `raise`."""
    return isinstance(node, ast.If) and all(
        not isinstance(part, ast.Raise) and names_fp8([part]) for part in node.body
    )


def fp8_arguments(content: bytes) -> Counter[str]:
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
