"""Interprets assignments, branches, loops and functions.

If a condition cannot be decided, both branches are followed and their states are merged.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tree_sitter import Node

from .....core.errors import UsageError
from .....core.limits import MAX_SHELL_STEPS
from ..unknown import marks, unknowns
from .conditions import Test, Truth, any_of, both, matches, negated
from .state import as_array, either
from .words import Expander, source

Action = Callable[[], Truth]


class Leave(Exception):
    """Unwinds the interpreter. Its argument is `exit`, `return`, `break` or `continue`."""


class Flow(Expander):
    """The control flow of the interpreter. A subclass supplies the simple commands."""

    def __init__(self) -> None:
        self.functions: dict[str, Node] = {}
        self.exports_all = False
        self.in_doubt = 0
        """The number of undecided conditions around the current statement."""
        self._shadowed: list[dict[str, dict[str, str] | None]] = []
        self._keyed: set[str] = set()
        self._steps = 0

    @abstractmethod
    def command(self, node: Node, redirects: Sequence[Node] = ()) -> Truth:
        """Interpret a simple command, and return whether it succeeds."""

    def run(self, *nodes: Node) -> Truth:
        """Interpret statements in order, and return whether the last one succeeds."""
        truth: Truth = True
        for node in (node for node in nodes if node.is_named and node.type != "comment"):
            self._steps += 1
            if self._steps > MAX_SHELL_STEPS:
                raise UsageError(
                    f"{self.undecided(node).place}: the script takes more than the limit of "
                    f"{MAX_SHELL_STEPS:,} steps. Give the job's flags after `--`."
                )
            truth = self._statement(node)
        return truth

    def call(self, body: Node, arguments: list[str]) -> Truth:
        """Interpret a function's body, and then restore the variables that it declared local."""
        outer, self.state.arguments = self.state.arguments, arguments
        self._shadowed.append({})
        try:
            with catching("return"):
                return self.run(body)
            return self.undecided(body)
        finally:
            self.state.arguments = outer
            for name, value in self._shadowed.pop().items():
                self.state.variables.pop(name, None)
                self.state.variables |= {} if value is None else {name: value}

    @contextmanager
    def subshell(self) -> Iterator[None]:
        """Discard the block's changes to variables when it ends. An `exit` ends only the block."""
        outer, self.state = self.state, self.state.copy()
        try:
            with catching("exit"):
                yield
        finally:
            self.state = outer

    def truth_of(self, number: str) -> Truth:
        """Return whether an arithmetic result is not zero, or the unknown that it depends on."""
        return next(iter(unknowns(number)), number != "0")

    def _statement(self, node: Node) -> Truth:
        children, field = node.children, node.child_by_field_name
        match node.type:
            case "command":
                return self.command(node)
            case "redirected_statement":
                return self._redirected(field("body"), node.children_by_field_name("redirect"))
            case "variable_assignment":
                self.assign(node)
            case "declaration_command":
                self._declare(source(children[0]), node.named_children)
            case "unset_command":
                for name in self.words(*node.named_children):
                    self.state.variables[name] = {}
            case "function_definition":
                self.functions[source(field("name"))] = children[-1]
            case "test_command":
                return Test(self, node, children[1:-1]).truth()
            case "compound_statement" if source(children[0]) == "((":
                return self.truth_of(self.arithmetic(self.inner_text(node)[2:-2], node))
            case "negated_command":
                return negated(self.run(*children))
            case "list":
                return self._list(node, partial(self.run, children[-1]))
            case "if_statement":
                return self._if(children)
            case "case_statement":
                items = [child for child in children if child.type == "case_item"]
                return self._case(self.text(*node.children_by_field_name("value")), items)
            case "for_statement":
                self._for(node)
            case "while_statement" | "c_style_for_statement":
                self._while(node)
            case "subshell" | "pipeline":
                for part in [children] if node.type == "subshell" else [[c] for c in children]:
                    with self.subshell():
                        self.run(*part)
                return self.undecided(node)
            case _:
                return self.run(*children)
        return True

    def _redirected(self, body: Node | None, redirects: list[Node]) -> Truth:
        """Interpret a statement with redirections.

        In `a && b > file`, the parser attaches the redirection to the whole list, but it belongs to
        the last command.
        """
        if body and body.type == "list":
            return self._list(body, partial(self._redirected, body.children[-1], redirects))
        if body and body.type == "command":
            return self.command(body, redirects)
        return self.run(body) if body else True

    def assign(self, node: Node) -> str:
        """Interpret an assignment, and return the variable's name."""
        target, given = node.children[0], node.child_by_field_name("value")
        name, appends = (
            source(target.child_by_field_name("name") or target),
            "+=" in source(node.children[1]),
        )
        value = dict(self.state.variables.get(name, {}))
        if given and given.type == "array":
            elements = [child for child in given.named_children if child.type != "comment"]
            if name in self._keyed:
                pairs = (self.text(element)[1:].partition("]=") for element in elements)
                value = (value if appends else {}) | {key: text for key, _, text in pairs}
            else:
                value = as_array([*(value.values() if appends else ()), *self.words(*elements)])
        else:
            index = "0"
            if target.type == "subscript":
                keys = target.children_by_field_name("index")
                index = self.text(*keys) if name in self._keyed else self.index(name, target)
            before = value.get(index, "") if appends else ""
            value[index] = before + (self.text(given) if given else "")
        self.within_limit(" ".join(value.values()))
        self.state.variables[name] = value
        self.state.exported |= {name} if self.exports_all else set()
        return name

    def _declare(self, keyword: str, operands: list[Node]) -> None:
        switches = "".join(source(node) for node in operands if source(node).startswith("-"))
        is_local = keyword in ("local", "declare", "typeset") and "g" not in switches
        for node in (node for node in operands if not source(node).startswith("-")):
            assigns = node.type == "variable_assignment"
            name, equals, text = (source if assigns else self.text)(node).partition("=")
            name = name.rstrip("+")
            if is_local and self._shadowed:
                self._shadowed[-1].setdefault(name, self.state.variables.get(name))
            self._keyed |= {name} if "A" in switches else set()
            if assigns:
                self.assign(node)
            elif equals:
                self.state.variables[name] = {"0": text}
            if "i" in switches and equals:
                self.arithmetic(f"{name}={self.state.variables[name].get('0')}", node)
            self.state.exported |= {name} if keyword == "export" or "x" in switches else set()

    def _branch(self, truth: Truth, taken: Action, otherwise: Action = lambda: True) -> Truth:
        """Follow the branch that `truth` selects, or both branches if it is unknown."""
        if isinstance(truth, bool):
            return taken() if truth else otherwise()
        before, ends = self.state, []
        for action in (taken, otherwise):
            self.state = before.copy()
            self.in_doubt += 1
            try:
                action()
            except Leave as left:
                if str(left) == "exit":
                    continue
            finally:
                self.in_doubt -= 1
            ends.append(self.state)
        if not ends:  # Both branches exit.
            raise Leave("exit")
        self.state = either(ends[0], ends[-1], truth)
        return truth

    def _list(self, node: Node, right: Action) -> Truth:
        left, is_and = self.run(node.children[0]), source(node.children[1]) == "&&"
        goes_on = left if is_and else negated(left)
        return (both if is_and else any_of)(left, self._branch(goes_on, right, lambda: left))

    def _if(self, parts: list[Node]) -> Truth:
        clauses = [part for part in parts if part.type in ("elif_clause", "else_clause")]
        own = [part for part in parts if part not in clauses]
        then = next((n for n, part in enumerate(own) if part.type == "then"), 0)
        others = [*clauses[0].children, *clauses[1:]] if clauses else []
        return self._branch(
            self.run(*own[:then]),
            partial(self.run, *own[then:]),
            lambda: self._if(others) if others else True,
        )

    def _case(self, text: str, items: list[Node]) -> Truth:
        if not items:
            return True
        patterns = items[0].children_by_field_name("value")
        truth: Truth = False
        for pattern in patterns:
            truth = any_of(truth, matches(text, self.pattern(pattern)))
        body = [child for child in items[0].children if child not in patterns]
        return self._branch(truth, partial(self.run, *body), partial(self._case, text, items[1:]))

    def _for(self, node: Node) -> None:
        name = source(node.child_by_field_name("variable"))
        listed = node.children_by_field_name("value")

        def turn(word: str) -> Truth:
            self.state.variables[name] = {"0": word}
            with catching("continue"):
                self.run(node.children[-1])
            return True

        with catching("break"):
            for word in self.words(*listed) if listed else self.state.arguments or []:
                word = marks(word) or (self.unknown(node) if "*" in word else word)
                self._branch(next(iter(unknowns(word)), True), partial(turn, word))

    def _while(self, node: Node) -> None:
        def calculate(part: str) -> Truth:
            text = " ".join(map(self.inner_text, node.children_by_field_name(part)))
            return self.truth_of(self.arithmetic(text or "1", node))

        def goes_on() -> Truth:
            if node.type == "c_style_for_statement":
                return calculate("condition")
            truth = self.run(*node.children_by_field_name("condition"))
            return negated(truth) if source(node.children[0]) == "until" else truth

        def turn() -> Truth:
            with catching("continue"):
                self.run(node.children[-1])
            return calculate("update")

        calculate("initializer")
        with catching("break"):
            for _ in range(MAX_SHELL_STEPS):
                before = self.state.copy()
                self._branch(truth := goes_on(), turn)
                # A loop that changes nothing, such as one that restarts the job, is followed once.
                if truth is not True or self.state == before:
                    return
            raise UsageError(
                f"{self.undecided(node).place}: the loop does not end. Give the flags after `--`."
            )


@contextmanager
def catching(keyword: str) -> Iterator[None]:
    """End the block quietly when the script leaves it with this keyword, such as `break`."""
    try:
        yield
    except Leave as left:
        if str(left) != keyword:
            raise
