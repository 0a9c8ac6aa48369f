"""Turning a dataclass into one function, so that a script needs neither `self` nor many methods."""

import ast
from copy import deepcopy
from typing import Any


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
