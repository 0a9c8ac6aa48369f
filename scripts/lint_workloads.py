"""Fail if code outside `workloads/` names a workload, or asks which one a case has.

The import contracts keep that code from importing a workload. This catches the other ways.
"""

import ast
from collections.abc import Iterator
from pathlib import Path

from gradcheck_harness.core.catalog import WORKLOADS
from gradcheck_harness.core.workload import workload_named

PACKAGE = Path(__file__).resolve().parents[1] / "gradcheck_harness"
_THE_TABLE = PACKAGE / "core/catalog.py"
_PUBLIC_NAMES = PACKAGE / "__init__.py"


def telling_words() -> set[str]:
    """Return the workloads' names, and the axes whose values show which workload a case has."""
    axes = (workload_named(name).case_type.axes().items() for name in WORKLOADS)
    return {*WORKLOADS, *(name for own in axes for name, axis in own if axis.ownership)}


def breaches(file: Path) -> Iterator[str]:
    """Yield a message for each line of the file that breaks the rule."""
    words = telling_words()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Compare):
            asked = any(_is_workload(side) for side in (node.left, *node.comparators))
            if asked and not isinstance(node.ops[0], ast.Is | ast.IsNot):
                yield f"{file}:{node.lineno}: asks which workload a case has"
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if node.value in WORKLOADS or (".workloads." in node.value and file != _PUBLIC_NAMES):
                yield f"{file}:{node.lineno}: names a workload"
        elif isinstance(node, ast.Call | ast.Subscript) and _looked_up(node) in words:
            yield f"{file}:{node.lineno}: reads an axis that only one workload has"


def _is_workload(node: ast.expr) -> bool:
    return getattr(node, "attr", None) == "workload" or _looked_up(node) == "workload"


def _looked_up(node: ast.expr) -> object:
    """Return the key of `settings[KEY]`, `settings.get(KEY)` or `value(KEY)`, if it is literal."""
    if isinstance(node, ast.Subscript) and ast.unparse(node.value).endswith("settings"):
        return getattr(node.slice, "value", None)
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("settings.get", ".value")):
        return getattr(node.args[0], "value", None) if node.args else None
    return None


if __name__ == "__main__":
    files = set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("workloads/**/*.py")) - {_THE_TABLE}
    found = [line for file in sorted(files) for line in breaches(file)]
    advice = "Give `Workload`, `Case` or `Trainer` a method, and let the workload override it."
    raise SystemExit("\n".join([*found, advice]) if found else 0)
