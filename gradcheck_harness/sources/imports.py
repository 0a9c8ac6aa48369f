"""Looks up what a graph.py imports from Transformer Engine (TE) in the package around that file.

The CPU engine answers every import of TE with a stand-in, so an import with a wrong name would
succeed there.
"""

import ast
import symtable
import warnings
from collections.abc import Iterator
from importlib.util import decode_source
from typing import NamedTuple

from .runtimes import PACKAGE
from .trees import Files


class TeImport(NamedTuple):
    """One module or name that graph.py imports from TE."""

    line: int
    target: str
    """Its full name, such as `transformer_engine.pytorch.utils.make_weak_ref`."""
    is_missing: bool
    """Whether the package's files show that it does not exist."""


def full_name(module: str, level: int) -> str:
    """Return the absolute name of a module that graph.py imports with `level` leading dots."""
    parents = [PACKAGE, "pytorch"][: max(3 - level, 0)] if level else []
    return ".".join(filter(None, [*parents, module]))


def te_imports(graph_py: bytes, package: Files) -> Iterator[TeImport]:
    """Yield each import of TE in a graph.py. `package` is empty for a file that stands alone."""
    for node in ast.walk(ast.parse(graph_py)):
        if isinstance(node, ast.Import):
            targets = [(alias.name, "") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = full_name(node.module or "", node.level)
            targets = [(module, alias.name) for alias in node.names]
        else:
            continue
        for module, name in targets:
            if module.startswith(PACKAGE):
                target = f"{module}.{name}" if name else module
                yield TeImport(node.lineno, target, _is_missing(package, module, name))


def _is_missing(package: Files, module: str, name: str) -> bool:
    is_compiled = module.partition(".")[0] != PACKAGE
    if is_compiled or f"{PACKAGE}/pytorch/__init__.py" not in package:
        return False
    path = module.replace(".", "/")
    if name in ("", "*"):
        return not _has_module(package, path)
    if _has_module(package, f"{path}/{name}"):
        return False
    return not _may_define(package.get(f"{path}/__init__.py", package.get(f"{path}.py", b"")), name)


def _has_module(package: Files, path: str) -> bool:
    return f"{path}.py" in package or any(file.startswith(f"{path}/") for file in package)


def _may_define(module: bytes, name: str) -> bool:
    """Return whether a module binds a name, or may have names that its source does not show."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # An invalid escape in a docstring is not our concern.
            table, tree = symtable.symtable(decode_source(module), "", "exec"), ast.parse(module)
    except (SyntaxError, ValueError):
        return True
    symbols = table.get_symbols()
    bound = (s for s in symbols if s.is_assigned() or s.is_imported() or s.is_declared_global())
    names = {symbol.get_name() for symbol in bound}
    return name in names or "__getattr__" in names or any(map(_may_add_names, ast.walk(tree)))


def _may_add_names(node: ast.AST) -> bool:
    is_star_import = isinstance(node, ast.alias) and node.name == "*"
    return is_star_import or (isinstance(node, ast.Name) and node.id == "globals")
