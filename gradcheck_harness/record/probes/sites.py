"""The source lines from which a probed call is made, and the Python numbers that they mention."""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from ...core.origin import SourceLine
from ..exceptions import is_framework, is_harness, is_under_test
from ..live.places import Place, frames, runs_users_code, syntax_nodes, variables_of
from .events import Setting, Site

_Owner = Literal["plumbing", "harness", "worker", "engine", "optimizer", "framework", "program"]
_PLUMBING = (
    *(
        f"/torch/{name}"
        for name in ("_ops.py", "_tensor.py", "_utils.py", "_compile.py", "_dynamo/")
    ),
    *(f"/torch/{name}" for name in ("overrides.py", "functional.py", "utils/_")),
    *("/record/probes/", "/record/live/compiler.py", "/emulation/hosts.py", "/emulation/draws.py"),
    "/emulation/trees.py",
)
"""The files that stand between a line and the probe of an operation that it calls."""
_WORKER = ("/gradcheck_harness/process/", "/gradcheck_harness/judge/")
_MISSING = object()


class CallStack(NamedTuple):
    """What the stack says about one probed call."""

    site: Site
    frame: FrameType | None
    """The frame of the innermost line that is not Python's, torch's, TE's or ours."""
    is_harness: bool
    """Whether the harness itself makes the call, for example to digest a tensor."""
    is_update: bool


def caller() -> CallStack:
    """Describe the caller. In a backward pass, only the frames inside that pass count."""
    innermost: FrameType | None = None
    lines: list[SourceLine] = []
    first_owner, is_update = None, False
    for frame in frames(sys._getframe(1)):
        if (owner := _owner_of(frame.f_code)) == "plumbing":
            continue
        first_owner = first_owner or owner
        is_update |= owner == "optimizer"
        if owner in ("engine", "worker"):
            break
        if owner == "program" and not (lines and lines[0].caption == ""):
            is_users = runs_users_code(frame)
            if is_users or not innermost:
                code = frame.f_code
                lines.insert(0, _line(code.co_filename, frame.f_lineno, code.co_name, is_users))
            innermost = innermost or frame
    return CallStack(tuple(lines), innermost, first_owner == "harness", is_update)


@cache
def _owner_of(code: CodeType) -> _Owner:
    file = code.co_filename
    if code.co_name in ("__torch_dispatch__", "__torch_function__"):
        return "plumbing"
    only_passes_on = code.co_name == "__call__" and {"super", "__call__"} <= {*code.co_names}
    if only_passes_on or any(part in file for part in _PLUMBING):
        return "plumbing"
    if is_harness(file):
        return "worker" if any(part in file for part in _WORKER) else "harness"
    if "run_backward" in code.co_names:  # Megatron calls autograd's engine directly.
        return "engine"
    if file.endswith("/torch/optim/optimizer.py") and code.co_name == "wrapper":
        return "optimizer"
    return "framework" if is_framework(file) and not is_under_test(file) else "program"


@cache
def _line(file: str, number: int, function: str, is_users: bool) -> SourceLine:
    place = Place(file, number)
    caption = "" if is_users else "in the library"
    return SourceLine(str(place), place.source, function.replace("<module>", ""), caption)


def numbers_on_line(frame: FrameType | None) -> tuple[tuple[str, Setting], ...]:
    """Return each variable, attribute or item in the frame's statement that is a Python number.

    The values are looked up in dictionaries, so that none of the program's code runs.
    """
    if not frame or not (expressions := _expressions(frame.f_code.co_filename).get(frame.f_lineno)):
        return ()
    scopes = variables_of(frame), frame.f_globals
    values = ((text, _value_of(node, scopes)) for text, node in expressions.items())
    return tuple((text, value) for text, value in values if isinstance(value, int | float))


@cache
def _expressions(file: str) -> dict[int, dict[str, ast.expr]]:
    found = defaultdict[int, dict[str, ast.expr]](dict)
    for statement in syntax_nodes(file):
        if isinstance(statement, ast.stmt) and not hasattr(statement, "body"):
            read = {
                ast.unparse(node): node
                for node in ast.walk(statement)
                if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)
                and isinstance(node.ctx, ast.Load)
            }
            for line in range(statement.lineno, (statement.end_lineno or 0) + 1):
                found[line] |= read
    return found


def _value_of(node: ast.expr, scopes: tuple[Mapping[str, Any], ...]) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Name):
        return next((scope[node.id] for scope in scopes if node.id in scope), _MISSING)
    if isinstance(node, ast.Attribute):
        found = (
            names[node.attr]
            for names in _namespaces(_value_of(node.value, scopes))
            if node.attr in names
        )
        return next(found, _MISSING)
    if isinstance(node, ast.Subscript):
        container, key = _value_of(node.value, scopes), _value_of(node.slice, scopes)
        if isinstance(container, dict) and type(key) in (str, int):
            return dict.get(container, key, _MISSING)
        if type(container) in (list, tuple) and type(key) is int and 0 <= key < len(container):
            return container[key]
    return _MISSING


def _namespaces(owner: object) -> Iterator[Mapping[str, Any]]:
    if type(owner).__dictoffset__:
        yield object.__getattribute__(owner, "__dict__")
    yield from map(vars, type(owner).__mro__)
