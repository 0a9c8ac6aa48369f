"""Following an entry function through the harness's source, and keeping what one case runs."""

import ast
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, is_dataclass
from functools import cache
from types import ModuleType
from typing import Any

from .fold import (
    UNKNOWN,
    Folder,
    evaluate,
    expression,
    flattened,
    inlined,
    names_in,
    source_of,
    spelled_out,
)

_OURS = __name__.partition(".")[0]
_LONGEST_INLINED = 60
_NOTHING = "__nothing__"  # marks a call that is left out, so that its statement is removed
Definition = ast.FunctionDef | ast.ClassDef


@dataclass
class Excerpt:
    """The parts of one script. The first four fields say how to cut, and `cut` fills the rest."""

    static: Mapping[str, object]
    omitted: Collection[str]
    written: Mapping[str, str] = field(default_factory=dict)
    """The expression to write for each static attribute that has no literal form.

    Its names are looked up in the entry function's module.
    """
    borrowed: Mapping[str, str] = field(default_factory=dict)
    """The import to write for each of the harness's names that the script should not define."""

    imports: set[str] = field(default_factory=set)
    constants: dict[str, str] = field(default_factory=dict)
    computed: dict[str, str] = field(default_factory=dict)
    """The constants that come after the definitions, because their expressions use them."""
    definitions: dict[Any, Definition] = field(default_factory=dict)
    body: list[ast.stmt] = field(default_factory=list)

    def cut(self, entry: Callable[..., Any]) -> None:
        """Collect the entry function's body, and the definitions, constants and imports it uses."""
        self.home = sys.modules[entry.__module__]
        self.body = self.define(entry).body
        waiting: list[ast.AST] = [*self.body, *map(expression, self.computed.values())]
        by_name = {node.name: thing for thing, node in self.definitions.items()}
        assert len(by_name) == len(self.definitions), "two quoted definitions share a name"
        names: set[str] = set()
        while waiting:
            for name in names_in(waiting.pop()) - names:
                names.add(name)
                if name in by_name:
                    waiting.append(self.definitions[by_name[name]])
        self.definitions = {k: node for k, node in self.definitions.items() if node.name in names}
        self.constants = {name: text for name, text in self.constants.items() if name in names}
        self.imports = {line for line in self.imports if line.split()[-1] in names}

    def define(self, thing: Any) -> Definition:
        """Return the cut definition of a function or class, and add it to the excerpt."""
        if thing not in self.definitions:
            [node] = ast.parse(inspect.getsource(thing)).body
            if isinstance(node, ast.ClassDef) and is_dataclass(thing):
                node = flattened(node)
            self.definitions[thing] = _Cutter(self, sys.modules[thing.__module__], node).visit(node)
        return self.definitions[thing]

    def drops(self, name: str) -> bool:
        """Return whether the script leaves out parameters of this name, and their arguments."""
        return name in self.static or name in self.omitted


class _Cutter(Folder):
    """Rewrites one function or class by the rules in this package's docstring."""

    def __init__(self, excerpt: Excerpt, module: ModuleType, node: ast.AST) -> None:
        self._excerpt, self._module = excerpt, module
        parts = list(ast.walk(node))
        local = {part.arg for part in parts if isinstance(part, ast.arg)}
        local |= {p.id for p in parts if isinstance(p, ast.Name) and isinstance(p.ctx, ast.Store)}
        self._globals = {name: value for name, value in vars(module).items() if name not in local}
        upper = {name: value for name, value in self._globals.items() if name.isupper()}
        self.known = upper | dict(excerpt.static)

    def statement(self, node: ast.stmt) -> Any:
        if isinstance(node, ast.Import | ast.ImportFrom):
            self._excerpt.imports.add(ast.unparse(node))
            return None
        if isinstance(node, ast.AnnAssign):
            if node.value is None:
                return None
            node = ast.Assign([node.target], node.value, lineno=0)
        target = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else ""
        if target.removeprefix("self.") in self._excerpt.static:
            return None
        cut = self.visit(node)
        head = cut.test if isinstance(cut, ast.If) else cut
        head = cut.iter if isinstance(cut, ast.For) else head
        compound = isinstance(cut, list | ast.With | ast.FunctionDef | None)
        return cut if compound or not self._is_omitted(head) else None

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        summary = (ast.get_docstring(node) or "").partition("\n")[0]
        node.body = self.block(node.body[bool(summary) :])
        node.type_comment, node.returns = summary or None, None
        node.decorator_list = list(map(self.visit, node.decorator_list))
        node.args.args = [a for a in node.args.args if not self._excerpt.drops(a.arg)]
        for parameter in (part for part in ast.walk(node.args) if isinstance(part, ast.arg)):
            parameter.annotation = None
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.ClassDef:
        node.body = self.block(node.body[bool(ast.get_docstring(node)) :])
        node.bases = list(map(self.visit, node.bases))
        return node

    def visit_With(self, node: ast.With) -> Any:
        items = [
            item
            for item in map(self.visit, node.items)
            if ast.unparse(item) != "nullcontext()" and not self._is_omitted(item)
        ]
        body = self.block(node.body)
        return ast.With(items, body, lineno=0) if items else body

    def visit_Call(self, node: ast.Call) -> ast.expr:
        match node.func:
            case ast.Attribute(ast.Call() as made) if is_dataclass(self._ours(made.func)):
                node = made  # The flattened class is its first method.
        callee = self._ours(node.func)
        names = list(inspect.signature(callee).parameters) if callee else []
        if callee and self._is_omitted(node.func):
            return ast.Name(_NOTHING, ast.Load())
        node.args = [
            self.visit(argument)
            for name, argument in zip([*names, *[""] * len(node.args)], node.args, strict=False)
            if not self._excerpt.drops(name)
        ]
        keywords = [k for k in node.keywords if ast.unparse(k.value) not in self._excerpt.omitted]
        node.keywords = [part for k in keywords for part in spelled_out(self.visit(k))]
        node.func = self.visit(node.func)
        match node:
            case ast.Call(ast.Name("getattr"), [owner, ast.Constant(str(name))]):
                return ast.Attribute(owner, name, ast.Load())
        if isinstance(definition := self._excerpt.definitions.get(callee), ast.FunctionDef):
            if not definition.body:
                return ast.Name(_NOTHING, ast.Load())
            return inlined(definition, node, _LONGEST_INLINED) or node
        return node

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.expr) or isinstance(node, ast.Constant):
            return super().visit(node)
        return self._known_value(node) or self._global(node) or super().visit(node)

    def _known_value(self, node: ast.expr) -> ast.expr | None:
        """Return a literal or a constant's name for the expression, if its value is known."""
        excerpt, text = self._excerpt, ast.unparse(node)
        name = text.rpartition(".")[2].upper().lstrip("_")
        if text in excerpt.written:
            written = expression(excerpt.written[text])
            written = _Cutter(excerpt, excerpt.home, written).visit(written)
            if isinstance(written, ast.Attribute):
                return written
            excerpt.computed[name] = ast.unparse(written)
            return ast.Name(name, ast.Load())
        value = evaluate(node, self.known)
        if value is UNKNOWN or (source := source_of(value)) is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float | list | tuple):
            return expression(source)
        if not isinstance(node, ast.Name | ast.Attribute):
            return None  # An expression such as a sum reads better with its named parts.
        assert excerpt.constants.setdefault(name, source) == source, f"two values of {name}"
        return ast.Name(name, ast.Load())

    def _global(self, node: ast.expr) -> ast.expr | None:
        """Add the definition or import that a global name needs. Return a definition's name."""
        if self._is_omitted(node):
            return None
        if isinstance(node, ast.Name) and node.id in self._excerpt.borrowed:
            self._excerpt.imports.add(self._excerpt.borrowed[node.id])
        elif thing := self._ours(node):
            return ast.Name(self._excerpt.define(thing).name, ast.Load())
        elif isinstance(node, ast.Name) and node.id in self._globals.keys() & _imports(
            self._module
        ):
            self._excerpt.imports.add(_imports(self._module)[node.id])
        return None

    def _ours(self, node: ast.expr) -> Any:
        """Return the harness's function or class that the node names, or None."""
        match node:
            case ast.Name(name):
                thing = self._globals.get(name)
            case ast.Attribute(ast.Name(name), attribute) if inspect.ismodule(
                module := self._globals.get(name)
            ):
                thing = getattr(module, attribute)
            case _:
                return None
        defined = inspect.isfunction(thing) or inspect.isclass(thing)
        return thing if defined and thing.__module__.startswith(_OURS) else None

    def _is_omitted(self, node: ast.AST) -> bool:
        """Return whether the node mentions an omitted name, or a call that was left out."""
        called = getattr(self._ours(node), "__name__", "") if isinstance(node, ast.expr) else ""
        return not {called, *names_in(node)}.isdisjoint([_NOTHING, *self._excerpt.omitted])


@cache
def _imports(module: ModuleType) -> dict[str, str]:
    """Return an import statement for each name that the module imports at its top level."""
    found = {}
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                found[alias.asname or alias.name] = f"{start}import {ast.unparse(alias)}"
    return found
