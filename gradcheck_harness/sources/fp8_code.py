"""Which code of a graph.py has to do with FP8, going by its names."""

import ast
import re
from collections import Counter
from collections.abc import Iterable, Iterator

_OF_FP8 = re.compile("fp8|fp4|quantiz|recipe|amax|calibrat|(?<!is_)autocast|\\benabled\\b", re.I)


def names_fp8(parts: Iterable[ast.AST]) -> bool:
    """Parameters and keywords are left to `fp8_arguments`: a new one beside them is no FP8."""
    return any(
        any(_OF_FP8.search(value) for _, value in ast.iter_fields(part) if isinstance(value, str))
        or names_fp8(ast.iter_child_nodes(part))
        for part in parts
        if not isinstance(part, ast.arguments | ast.keyword)
    )


def opens_fp8(node: ast.AST) -> bool:
    if isinstance(node, ast.FunctionDef):
        return bool(_OF_FP8.search(node.name))
    return isinstance(node, ast.If) and names_fp8([node.test])


def guards_fp8(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and all(
        not isinstance(part, ast.Raise) and names_fp8([part]) for part in node.body
    )


def fp8_arguments(content: bytes) -> Counter[str]:
    """Return the file's parameters and keywords for FP8, with their values."""
    return Counter(filter(_OF_FP8.search, _arguments(ast.parse(content))))


def _arguments(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword):
            yield ast.unparse(node)
        elif isinstance(node, ast.arguments):
            defaults = [None] * (len(node.args) - len(node.defaults)) + node.defaults
            pairs = zip(
                [*node.args, *node.kwonlyargs], [*defaults, *node.kw_defaults], strict=False
            )
            yield from (f"{name.arg}: {value and ast.unparse(value)}" for name, value in pairs)
