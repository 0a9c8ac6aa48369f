"""Simplifying syntax trees: constant folding, inlining, and turning a dataclass into a function."""

import ast
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch

UNKNOWN: Any = object()
_PURE = (
    *(ast.Constant, ast.Name, ast.Attribute, ast.Subscript, ast.Tuple, ast.Load),
    *(ast.Compare, ast.cmpop, ast.UnaryOp, ast.unaryop, ast.BinOp, ast.operator),
)


def evaluate(node: ast.expr, known: Mapping[str, object]) -> Any:
    """Return the expression's value, or `UNKNOWN` if it has a call or an unknown name."""
    is_pure = all(isinstance(part, _PURE) for part in ast.walk(node))
    if not is_pure or not names_in(node) <= known.keys():
        return UNKNOWN
    return eval(ast.unparse(node), dict(known))


def names_in(node: ast.AST) -> set[str]:
    """Return the names that the node reads or assigns."""
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def expression(text: str) -> ast.expr:
    """Parse the source of one expression."""
    return ast.parse(text, mode="eval").body


def source_of(value: object) -> str | None:
    """Return a literal for the value, or None if the value is not plain data."""
    if value is None or isinstance(value, bool | int | float | str | torch.dtype):
        return repr(value)
    if isinstance(value, dict):
        return repr(value) if all(map(source_of, value.values())) else None
    if isinstance(value, list | tuple) and all(parts := list(map(source_of, value))):
        text = ", ".join(map(str, parts))
        return (
            f"[{text}]" if isinstance(value, list) else f"({text}{',' if len(parts) == 1 else ''})"
        )
    return None


class Folder(ast.NodeTransformer):
    """Evaluates the conditions on `known` names, and removes the branches that cannot run."""

    known: Mapping[str, object]

    def condition(self, node: ast.expr) -> ast.expr:
        """Return the condition as a constant if its value is known, and otherwise simplified."""
        if (value := evaluate(node, self.known)) is not UNKNOWN:
            return ast.Constant(bool(value))
        folded: ast.expr = self.visit(node)
        return folded

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        """Remove the known operands of `and` or `or`, unless one of them decides the result."""
        decisive, left = isinstance(node.op, ast.Or), []
        for operand in map(self.condition, node.values):
            if not isinstance(operand, ast.Constant):
                left.append(operand)
            elif bool(operand.value) == decisive:
                return operand
        return ast.BoolOp(node.op, left) if left[1:] else (*left, ast.Constant(not decisive))[0]

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        """Keep only the chosen value if the condition is known."""
        if isinstance(test := self.condition(node.test), ast.Constant):
            return self.visit(node.body if test.value else node.orelse)
        return ast.IfExp(test, self.visit(node.body), self.visit(node.orelse))

    def visit_If(self, node: ast.If) -> Any:
        """Keep only the chosen branch if the condition is known. Remove an empty `if`."""
        if isinstance(test := self.condition(node.test), ast.Constant):
            return self.block(node.body if test.value else node.orelse)
        body, orelse = self.block(node.body), self.block(node.orelse)
        return ast.If(test, body or [ast.Pass()], orelse) if body or orelse else None

    def visit_For(self, node: ast.For) -> Any:
        """Remove a loop whose body has become empty."""
        body = self.block(node.body)
        return ast.For(node.target, self.visit(node.iter), body, [], lineno=0) if body else None

    def visit_Dict(self, node: ast.Dict) -> ast.Dict:
        """Turn `{**{"a": 1}}` into `{"a": 1}`."""
        self.generic_visit(node)
        flat = ast.Dict([], [])
        for key, value in zip(node.keys, node.values, strict=True):
            part = (
                value if key is None and isinstance(value, ast.Dict) else ast.Dict([key], [value])
            )
            flat.keys += part.keys
            flat.values += part.values
        return flat

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.JoinedStr:
        """Merge an f-string's fields that are constant strings into its text."""
        self.generic_visit(node)
        fields = (getattr(part, "value", None) for part in node.values)
        node.values = [
            field if isinstance(field, ast.Constant) and isinstance(field.value, str) else part
            for part, field in zip(node.values, fields, strict=True)
        ]
        return node

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Return the simplified statements, without those that follow a `return`."""
        kept: list[ast.stmt] = []
        for statement in statements:
            found = self.statement(statement)
            kept += found if isinstance(found, list) else [found] if found else []
            if kept and isinstance(kept[-1], ast.Return):
                break
        return kept

    def statement(self, node: ast.stmt) -> Any:
        """Return what replaces the statement: a statement, a list of them, or None."""
        return self.visit(node)


def spelled_out(keyword: ast.keyword) -> list[ast.keyword]:
    """Turn `**{"a": 1}` into `a=1`."""
    if keyword.arg is not None or not isinstance(keyword.value, ast.Dict):
        return [keyword]
    pairs = zip(keyword.value.keys, keyword.value.values, strict=True)
    return [
        ast.keyword(None if key is None else ast.literal_eval(key), value) for key, value in pairs
    ]


def inlined(function: ast.FunctionDef, call: ast.Call, longest: int) -> ast.expr | None:
    """Return the expression that the function returns, with the call's arguments filled in.

    Return None if the expression has more than `longest` characters, or if inlining is not safe.
    """
    [first, *_], names = function.body, [parameter.arg for parameter in function.args.args]
    if not isinstance(first, ast.Return) or first.value is None or function.args.vararg:
        return None
    text = ast.unparse(first.value)
    binds = any(isinstance(part, ast.comprehension | ast.Lambda) for part in ast.walk(first))
    plain = all(isinstance(argument, ast.Name | ast.Constant) for argument in call.args)
    if len(text) > longest or binds or not plain or call.keywords or len(names) != len(call.args):
        return None
    arguments = dict(zip(names, call.args, strict=True))

    class Substitution(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return arguments.get(node.id, node)

    result: ast.expr = Substitution().visit(expression(text))
    return result


def flattened(node: ast.ClassDef) -> ast.FunctionDef:
    """Return the class's first method as a function whose parameters are the class's fields.

    The other public methods become nested functions, defined just before the last statement.
    """
    methods = {part.name: part for part in node.body if isinstance(part, ast.FunctionDef)}
    public: list[ast.FunctionDef] = [
        _Flattener(methods).visit(method) for name, method in methods.items() if name[0] != "_"
    ]
    main, *nested = public
    fields = (part.target for part in node.body if isinstance(part, ast.AnnAssign))
    main.args.args = [ast.arg(ast.unparse(field)) for field in fields]
    main.body[-1:-1] = nested
    return main


class _Flattener(ast.NodeTransformer):
    """Removes `self`, and replaces each call of a private method with that method's body."""

    def __init__(self, methods: dict[str, ast.FunctionDef], target: ast.expr | None = None) -> None:
        self._methods, self._target = methods, target

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.arg("self"):
                return None
            case ast.Attribute(ast.Name("self"), name, context):
                return ast.Name(name, context)
            case ast.Return(ast.expr() as value) if self._target:
                return ast.Assign([self._target], self.visit(value), lineno=0)
            case ast.Expr(call) if method := self._private_method(call):
                return self._body_of(method, None)
            case ast.Assign([target], call) if method := self._private_method(call):
                return self._body_of(method, self.visit(target))
        return self.generic_visit(node)

    def _private_method(self, node: ast.expr) -> ast.FunctionDef | None:
        """Return the private method that the node calls, if it calls one."""
        match node:
            case ast.Call(ast.Attribute(ast.Name("self"), name), arguments) if name[0] == "_":
                names = [parameter.arg for parameter in self._methods[name].args.args[1:]]
                assert names == list(map(ast.unparse, arguments)), f"{name} renames an argument"
                return self._methods[name]
        return None

    def _body_of(self, method: ast.FunctionDef, target: ast.expr | None) -> Any:
        """Return the method's statements, with `return` turned into an assignment to `target`."""
        body = _Flattener(self._methods, target).visit(deepcopy(method)).body
        return body[1:] if ast.get_docstring(method) else body
