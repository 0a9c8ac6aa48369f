"""Interprets statements: simple commands, branches, loops and functions."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..unknown import Doubt, Unknown, as_text, bare, uncounted, unknowns
from . import syntax
from .arithmetic import integer
from .assignments import bind, declare, expanded
from .builtins import BUILTINS, TRAPS_ERRORS
from .conditions import matches, predicate
from .context import Action, ShellContext
from .folders import contents, output_key
from .programs import run_program
from .scripts import TOOLS, skip_unknown_code
from .state import (
    ARGUMENTS,
    ShellState,
    ShellVariable,
    Truth,
    any_of,
    both,
    negated,
    outline,
    scalar,
)
from .store import CannotFollow, Undetermined
from .utilities import UTILITIES, run_utility
from .variables import assign
from .words import expand_text, expand_words

_MOST_UNDECIDED_TURNS = 8


class Shell(ShellContext):
    """Interprets a script, and collects the commands that could be its Megatron launch."""

    def run(self, statement: syntax.Statement) -> Truth:
        if not isinstance(statement, syntax.Predicate):
            self.at = getattr(statement, "at", self.at)
        self.spend(0 if isinstance(statement, syntax.CommandList) else 1)
        try:
            self.status = self._statement(statement)
        except Undetermined as error:
            self.status = error.unknown
        if self.status is False and not self.tested and isinstance(statement, _CAN_FAIL):
            if self.text_of(TRAPS_ERRORS):
                raise self.refusal("fails, and so runs the script's trap for errors")
            if self.is_on("-e"):
                self.stop(False)
        return self.status

    def substitute(self, body: syntax.CommandList) -> Truth:
        self.put("-e", None)
        match body.statements:
            case [syntax.SimpleCommand(at, [], [], [redirection])] if redirection.operator == "<":
                self.at = at  # `$(<file)` is short for `$(cat file)`.
                return self.command(["cat", expand_text(self, redirection.target)], None, False)
        return self.run(body)

    def command(self, words: list[str], stdin: str | None, functions: bool = True) -> Truth:
        if not words:
            return True
        name, doubt = bare(words[0]), next(iter(unknowns(words[0])), None)
        function = self.state.functions.get(name) if functions else None
        if doubt and doubt.is_condition and (function or name in BUILTINS or "=" in name):
            raise self.refusal(f"runs other commands depending on `{doubt.source}`")
        if name.startswith("--"):
            raise CannotFollow(
                f"{self.at.place}: {name} begins a command of its own. The line before it needs a "
                "backslash as its very last character, and no comment may come between."
            )
        if doubt and not name and not words[1:] and not self.at.origin.path:
            return skip_unknown_code(self, doubt)
        if doubt:
            return run_program(self, words, stdin)
        if isinstance(function, Unknown):
            raise self.refusal(f"calls a function whose definition depends on `{function.source}`")
        if function:
            return self._call(function, words[1:])
        if name in BUILTINS:
            return BUILTINS[name](self, words[1:], stdin)
        if name in UTILITIES:
            return run_utility(self, name, words[1:], stdin) or self.unknown()
        return run_program(self, words, stdin)

    def _statement(self, node: syntax.Statement) -> Truth:
        truth: Truth = True
        match node:
            case syntax.SimpleCommand():
                return self._simple(node)
            case syntax.CommandList():
                for statement in node.statements:
                    truth = self.run(statement)
            case syntax.AndOr():
                return self._and_or(node)
            case syntax.Negation():
                return negated(self._test(node.body))
            case syntax.Brackets():
                return self._test(node.body)
            case syntax.Predicate():
                return predicate(self, node)
            case syntax.Calculation():
                return integer(self, expand_text(self, node.expression), node.at) != 0
            case syntax.IfStatement():
                return self._first_of(
                    [(partial(self._test, test), body) for test, body in node.branches],
                    node.otherwise,
                )
            case syntax.CaseStatement():
                fits = partial(self._matches_any, expand_text(self, node.subject))
                items = [(partial(fits, patterns), body) for patterns, body in node.items]
                return self._first_of(items, syntax.CommandList([]))
            case syntax.ForLoop():
                return self.until("break", partial(self._for, node))
            case syntax.WhileLoop():
                return self.until("break", partial(self._while, node))
            case syntax.FunctionDefinition():
                if node.name not in TOOLS:
                    self.state.functions[node.name] = node
            case syntax.Subshell():
                truth = self.in_subshell(partial(self.run, node.body))
                return node.in_background or truth
            case syntax.Pipe():
                return self._pipe(node)
            case syntax.Redirected():
                with self._redirected(node.redirections):
                    return self.run(node.body)
            case syntax.Unreadable():
                raise self.refusal(node.cause)
        return truth

    def _test(self, node: syntax.Statement) -> Truth:
        """Interpret a statement whose failure does not end the script, even under `set -e`."""
        self.tested += 1
        try:
            return self.run(node)
        finally:
            self.tested -= 1

    def _and_or(self, node: syntax.AndOr) -> Truth:
        truth = self._test(node.first)
        for index, (operator, statement) in enumerate(node.rest, 1):
            run = partial(self.run if index == len(node.rest) else self._test, statement)
            if operator == ";":
                truth = run()
            elif operator == "&&":
                truth = self.branch(truth, run, lambda: False)
            else:
                truth = self.branch(truth, lambda: True, run)
        return truth

    def _matches_any(self, text: str, patterns: list[syntax.Word]) -> Truth:
        truth: Truth = False
        for pattern in patterns:
            truth = truth if truth is True else any_of(truth, matches(self, text, pattern))
        return truth

    def _first_of(
        self, choices: Sequence[tuple[Action, syntax.Statement]], otherwise: syntax.Statement
    ) -> Truth:
        """Run the statement of the first test that holds."""
        for index, (test, body) in enumerate(choices, 1):
            if (truth := test()) is not False:
                rest = partial(self._first_of, choices[index:], otherwise)
                return self.branch(truth, partial(self.run, body), rest)
        return self.run(otherwise)

    def _turn(self, body: syntax.CommandList) -> Truth:
        return self.until("continue", partial(self.run, body))

    def _for(self, node: syntax.ForLoop) -> Truth:
        def turn(word: str) -> Truth:
            assign(self, node.name, word)
            return self._turn(node.body)

        truth: Truth = True
        for word in expand_words(self, node.words):
            if doubt := uncounted(word):
                one = word.replace(doubt.marked(Doubt.VALUES), doubt.marked(Doubt.WORD))
                truth = self._repeat(partial(turn, as_text(one)), doubt.as_value())
            else:
                truth = turn(word)
        return truth

    def _while(self, node: syntax.WhileLoop) -> Truth:
        def turn() -> Truth:
            truth = self._turn(node.body)
            if node.step:
                self._test(node.step)
            return truth

        def maybe_turn() -> Truth:
            self.branch(self._test(node.condition), lambda: True, self._break)
            return turn()

        target = self.targets[-1]
        truth: Truth = True
        while not target.arrivals:
            start, before = len(self.written), self.copy_state()
            self.branch(self._test(node.condition), lambda: True, partial(self._break, truth))
            truth = turn()
            if not target.arrivals and not self._changes(before, start):
                self.stop(self.unknown(node.at))  # The loop never ends, as one that restarts a job.
        return self._repeat(maybe_turn, target.arrivals[0].condition)

    def _break(self, truth: Truth = True) -> Truth:
        self.leave("break", truth)
        return truth

    def _repeat(self, turn: Action, doubt: Unknown) -> Truth:
        """Follow an unknown number of further turns of a loop, until they add nothing new."""
        for _ in range(_MOST_UNDECIDED_TURNS):
            start, before = len(self.written), self.copy_state()
            self.branch(doubt, turn)
            if all(outline(old) == outline(new) for old, new in self._changes(before, start)):
                return doubt
        self.forget(doubt)
        return doubt

    def _changes(
        self, before: ShellState, start: int
    ) -> list[tuple[ShellVariable | None, ShellVariable | None]]:
        """Return the old and new value of each variable that changed since the write `start`."""
        keys = {key for key in self.written[start:] if not key.startswith(">")}
        pairs = ((before.variables.get(key), self.state.variables.get(key)) for key in keys)
        return [(old, new) for old, new in pairs if old != new]

    def _call(self, function: syntax.FunctionDefinition, arguments: list[str]) -> Truth:
        self.scopes.append(set())
        try:
            for key in (ARGUMENTS, "BASH_SOURCE"):
                self.make_local(key)
            self.set_arguments(arguments)
            self.put("BASH_SOURCE", scalar(function.at.origin.path or self.text_of("BASH_SOURCE")))
            return self.until("return", partial(self.run, function.body), self.restore_locals)
        finally:
            self.scopes.pop()

    def _pipe(self, node: syntax.Pipe) -> Truth:
        def stage(statement: syntax.Statement, stdin: str | None) -> Truth:
            if isinstance(statement, syntax.SimpleCommand):
                self.at = statement.at
                try:
                    return self._simple(statement, stdin)
                except Undetermined as error:
                    return error.unknown
            return self.run(statement)

        stdin: str | None = None
        earlier: Truth = True
        for statement in node.stages[:-1]:
            stdin = self.output_of(partial(stage, statement, stdin))
            earlier = both(earlier, self.status)
        truth = self.in_subshell(partial(stage, node.stages[-1], stdin))
        # With `pipefail`, an earlier stage can make the pipeline fail.
        return truth if earlier is True or truth is False else self.unknown(node.at)

    def _simple(self, node: syntax.SimpleCommand, stdin: str | None = None) -> Truth:
        if not node.words:
            for assignment in node.assignments:
                bind(self, expanded(self, assignment))
            with self._redirected(node.redirections):
                return self.status if re.search(r"\$\((?!\()|`", node.at.text) else True
        if any(isinstance(word, syntax.AssignmentWord) for word in node.words):
            keyword, *operands = (
                each
                for word in node.words
                for each in (
                    [expanded(self, word)]
                    if isinstance(word, syntax.AssignmentWord)
                    else expand_words(self, [word])
                )
            )
            return declare(self, str(keyword), operands)
        words = expand_words(
            self, (w for w in node.words if not isinstance(w, syntax.AssignmentWord))
        )
        if words == ["exec"]:  # It redirects all later output.
            self.write(self.unsupported().mark)
        with self._redirected(node.redirections, stdin) as given:
            if not words:
                return self._simple(node._replace(words=[], redirections=[]))
            with self._exporting(node.assignments):
                return self.command(words, given)

    @contextmanager
    def _exporting(self, assignments: list[syntax.AssignmentWord]) -> Iterator[None]:
        """Apply the assignments in front of a command, for that command only."""
        before = {node.name: self.state.variables.get(node.name) for node in assignments}
        for node in assignments:
            bind(self, expanded(self, node))
            self.put(node.name, replace(self.state.variables[node.name], exported=True))
        try:
            yield
        finally:
            for name, variable in before.items():
                self.put(name, variable)

    @contextmanager
    def _redirected(
        self, redirections: list[syntax.Redirection], stdin: str | None = None
    ) -> Iterator[str | None]:
        """Send the block's output where the redirections say, and yield its input if known."""
        sink = self.sink
        for node in redirections:
            target = expand_text(self, node.target)
            if node.operator.startswith("<"):
                if node.descriptor in ("", "0"):
                    documents = {"<<<": f"{target}\n", "<<": target, "<<-": target}
                    stdin = (
                        contents(self, target)
                        if node.operator == "<"
                        else documents.get(node.operator)
                    )
            elif node.descriptor not in ("", "1") or target in ("/dev/stdout", "1"):
                continue
            elif node.operator == ">&" or target.startswith("/dev/"):
                sink = ""
            else:
                sink = output_key(self, target)
                if not node.operator.endswith(">>"):
                    self.put(sink, scalar(""))
                elif sink not in self.state.variables:
                    self.put(sink, scalar(self.unknown().marked(Doubt.TEXT) + "\n"))
        with self.writing_to(sink):
            yield stdin


_CAN_FAIL = (
    syntax.SimpleCommand,
    syntax.Subshell,
    syntax.Pipe,
    syntax.Brackets,
    syntax.Calculation,
)
"""The statements whose failure ends a script under `set -e`."""
