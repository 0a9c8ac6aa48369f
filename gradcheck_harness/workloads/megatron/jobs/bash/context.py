"""Follows jumps, subshells and both sides of an undecided condition, and merges their states."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from .....core.redaction import marks_a_secret
from ..job import ASSIGNMENT
from ..unknown import Unknown
from .notes import ScriptInput
from .state import ShellState, ShellVariable, Truth, either, scalar
from .store import CannotFollow, ShellStore
from .syntax import CommandList, Statement

Action = Callable[[], Truth]


class PathEnd(NamedTuple):
    """The state in which one path through the script left a construct early."""

    state: ShellState
    truth: Truth
    condition: Unknown


@dataclass
class JumpTarget:
    """The end of a construct, to which `exit`, `return`, `break` or `continue` jumps."""

    keyword: str
    arrivals: list[PathEnd] = field(default_factory=list)
    """The paths that jumped here under an undecided condition."""


class Jump(Exception):
    """Unwinds the interpreter to a `JumpTarget`."""

    def __init__(self, target: JumpTarget, truth: Truth) -> None:
        self.target, self.truth = target, truth


class ShellContext(ShellStore, ABC):
    """The state of the interpreter. `shell.Shell` adds the statements."""

    def __init__(self, path: Path, given: ScriptInput) -> None:
        super().__init__(path, given)
        self.status: Truth = True
        """Whether the latest command succeeded."""
        self.targets: list[JumpTarget] = []
        self.tested = 0
        """The number of enclosing conditions, within which `set -e` does not apply."""
        self.doubts: list[Unknown] = []
        self.launchers: list[list[str]] = []
        self.parsed: dict[Path, tuple[str, CommandList]] = {}

    @abstractmethod
    def run(self, statement: Statement) -> Truth:
        """Interpret a statement, and return whether it succeeds."""

    @abstractmethod
    def substitute(self, body: CommandList) -> Truth:
        """Interpret the statements of `$(...)`, in the subshell that the caller has entered."""

    @abstractmethod
    def command(self, words: list[str], stdin: str | None, functions: bool = True) -> Truth:
        """Interpret a simple command whose words are expanded."""

    def leave(self, keyword: str, truth: Truth = True, levels: int = 1) -> None:
        """Jump to the end of an enclosing construct. As in bash, nothing happens without one."""
        found = []
        for target in reversed(self.targets):
            if target.keyword == keyword:
                found.append(target)
            elif target.keyword == "return" and keyword != "exit":
                break
        if found:
            raise Jump(found[:levels][-1], truth)

    def stop(self, truth: Truth) -> None:
        """End the script, and keep an explanation in case that it has started no job."""
        if not self.doubts and not any(target.arrivals for target in self.targets):
            why, fix = "", "Give it the arguments (--arg) and the variables that it expects"
            for unset in list(self.notes.unset.values())[-1:]:
                why = f" It tested {unset.source}, which {unset.cause}."
            self.notes.exits.append(
                f"{self.at.place}: the script ends at `{self.at.quote}`, before it starts "
                f"Megatron.{why} {fix}."
            )
        self.leave("exit", truth)

    def output_of(self, action: Action) -> str:
        """Run an action in a subshell, and return what it prints."""
        key = f">{len(self.written)}"
        self.put(key, scalar(""))
        with self.writing_to(key):
            self.status = self.in_subshell(action)
        printed = self.text_of(key)
        self.put(key, None)
        return printed

    def in_subshell(self, action: Action) -> Truth:
        """Run an action, and then undo all of its effects but for what it wrote."""
        outer, start, at = (self.copy_state(), self.targets), len(self.written), self.at
        # `return` ends a subshell within a function, and `break` does not reach outside it.
        in_function = any(target.keyword == "return" for target in self.targets)
        self.targets = []
        try:
            return self.until(
                "exit", (lambda: self.until("return", action)) if in_function else action
            )
        except CannotFollow as error:
            self.notes.dead_ends.append(str(error))
            self.write(self.unsupported(at).mark)
            return self.unsupported(at)
        finally:
            inner, (self.state, self.targets), self.at = self.state, outer, at
            files = {key for key in self.written[start:] if key.startswith(">")}
            del self.written[start:]
            for key in files:
                self.put(key, inner.variables.get(key))

    def branch(self, condition: Truth, then: Action, otherwise: Action = lambda: True) -> Truth:
        """Run one of two actions. If the condition is undecided, run both and merge the states."""
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        start, ends, jumps = len(self.written), [], []
        self.doubts.append(condition)
        try:
            for state, action in ((self.copy_state(), then), (self.state, otherwise)):
                self.state, self.status = state, condition
                try:
                    truth = action()
                    ends.append(PathEnd(self.state, truth, condition))
                except Jump as jump:
                    jumps.append((jump, PathEnd(self.state, jump.truth, condition)))
        finally:
            self.doubts.pop()
        for left, end in jumps if ends else jumps[:1]:
            left.target.arrivals.append(end)
        if not ends:
            raise jumps[1][0]
        return self._merge(ends, start)

    def until(
        self, keyword: str, action: Action, finish: Callable[[], None] | None = None
    ) -> Truth:
        """Run an action that `keyword` may leave early. `finish` ends each path through it."""
        target, start = JumpTarget(keyword), len(self.written)
        self.targets.append(target)
        try:
            truth = action()
        except Jump as jump:
            truth = jump.truth
            if jump.target is not target:
                if not target.arrivals:
                    raise
                state, truth, condition = target.arrivals.pop()
                jump.target.arrivals.append(PathEnd(self.state, jump.truth, condition))
                self.state = state
        finally:
            self.targets.pop()
        if not (target.arrivals or finish):
            return truth
        ends = [PathEnd(self.state, truth, Unknown("", "")), *target.arrivals]
        if finish:
            for end in ends:
                self.state = end.state
                finish()
        return self._merge(ends, start)

    def _merge(self, ends: list[PathEnd], start: int) -> Truth:
        """Make the state that of any one of these paths, which parted at the write `start`."""
        (self.state, truth, _), *others = ends
        if not others:
            return truth
        keys = self.written[start:] = list(dict.fromkeys(self.written[start:]))
        for other, other_truth, condition in others:
            self.spend(len(keys) / 20)
            merged = {}
            for key in keys:
                if self.state.variables.get(key) != other.variables.get(key):
                    merged[key] = self._either(key, self._get_in(other, key), condition)
                    self.check_size(merged[key].elements)
                    self.spend(0.5)
            self.state.variables |= merged
            self.state.unread = self.state.unread or other.unread
            if self.state.functions != other.functions:
                self._merge_functions(other, condition)
            truth = truth if truth == other_truth else condition
        return truth

    def _either(self, key: str, theirs: ShellVariable | None, condition: Unknown) -> ShellVariable:
        """Return a variable that differs between two paths, unless the user has given its value."""
        can_be_given = ASSIGNMENT.fullmatch(f"{key}=") and not marks_a_secret(key)
        ours = self.get(key)
        if not can_be_given or any(own and own.is_array for own in (ours, theirs)):
            return either(key, ours, theirs, condition)
        if key in self.stand_ins:
            return replace(either(key, ours, theirs, condition), elements=(self.stand_ins[key],))
        if not condition.supply():
            condition = condition._replace(remedy=f"give the value of {key} with `-- {key}=VALUE`")
        return either(key, ours, theirs, condition)

    def _get_in(self, state: ShellState, key: str) -> ShellVariable | None:
        own, self.state = self.state, state
        try:
            return self.get(key)
        finally:
            self.state = own

    def _merge_functions(self, other: ShellState, condition: Unknown) -> None:
        functions = self.state.functions
        for name in functions | other.functions:
            if functions.get(name) is not other.functions.get(name):
                functions[name] = condition
