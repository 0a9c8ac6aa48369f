"""What every part of the interpreter shares: variables, limits, and undecided conditions."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from .....core.errors import UsageError
from .....core.limits import MAX_CONFIG_BYTES, MAX_SHELL_STEPS
from .....core.redaction import marks_a_secret
from ..job import ASSIGNMENT
from ..unknown import Doubt, Unknown, bare, unknowns, unset_in
from .notes import ScriptInput, ScriptNotes
from .parser import OUTSIDE
from .state import ARGUMENTS, ShellState, ShellVariable, Truth, either, scalar
from .syntax import CommandList, Extent, SourceText, Statement

Action = Callable[[], Truth]
USUAL_IFS = " \t\n"
_OF_SCHEDULERS = re.compile(
    r"(SLURMD?|PBS|LSB|SGE|PJM|COBALT|FLUX|OMPI_COMM|PMIX?|PET|TORCHELASTIC|KUBERNETES)_\w+|"
    r"(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|JOB_ID|NHOSTS|NSLOTS"
)
_OF_BASH = re.compile(
    r"BASH\w*|S?RANDOM|SECONDS|EPOCH\w+|LINENO|FUNCNAME|PIPESTATUS|SHELLOPTS|SHLVL|DIRSTACK|"
    r"(E?U|PP)ID|GROUPS|HOST(NAME|TYPE)|(OS|MACH)TYPE|[_$!-]"
)
_CHARACTERS_PER_STEP = 50_000
_ENTRIES_PER_STEP = 2_000


class Undetermined(Exception):
    """Abandons an expression or a command whose result cannot be known."""

    def __init__(self, unknown: Unknown) -> None:
        self.unknown = unknown


class CannotFollow(UsageError):
    """The shell does something after which none of its further commands can be known."""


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


class ShellContext(ABC):
    """The state of the interpreter. `shell.Shell` adds the statements."""

    def __init__(self, path: Path, given: ScriptInput) -> None:
        self.path, self.stand_ins = path, given.stand_ins
        self.supplied = {
            name: text
            for name, text in {**given.environment, **given.stand_ins}.items()
            if not (
                marks_a_secret(name) or _OF_BASH.fullmatch(name) or name in ("IFS", "PWD", "PS1")
            )
        }
        self.state = ShellState()
        self.notes = ScriptNotes()
        self.at = Extent(SourceText("", path.name), 0, 0)
        """The statement that is being interpreted."""
        self.status: Truth = True
        """Whether the latest command succeeded."""
        self.written: list[str] = []
        """The key of every write so far. It tells which variables a stretch of code changed."""
        self.targets: list[JumpTarget] = []
        self.scopes: list[set[str]] = []
        """The local names of each function that is running."""
        self.tested = 0
        """The number of enclosing conditions, within which `set -e` does not apply."""
        self.doubts: list[Unknown] = []
        self.launchers: list[list[str]] = []
        self.sink = ""
        """The key of the variable that collects standard output, if anything does."""
        self.parsed: dict[Path, tuple[str, CommandList]] = {}
        self._steps = 0.0

    @abstractmethod
    def run(self, statement: Statement) -> Truth:
        """Interpret a statement, and return whether it succeeds."""

    @abstractmethod
    def substitute(self, body: CommandList) -> Truth:
        """Interpret the statements of `$(...)`, in the subshell that the caller has entered."""

    @abstractmethod
    def command(self, words: list[str], stdin: str | None, functions: bool = True) -> Truth:
        """Interpret a simple command whose words are expanded."""

    def spend(self, steps: float) -> None:
        """Count work against the limit, which bounds the time that any script takes to read."""
        self._steps += steps
        if self._steps > MAX_SHELL_STEPS:
            raise UsageError(
                f"{self.at.place}: the script takes more than the limit of {MAX_SHELL_STEPS:,} "
                "steps to read. Give a run's log, or the job's flags after `--`."
            )

    def check_size(self, texts: Sequence[str]) -> None:
        """Raise an error if these texts are too long to be joined into one value."""
        size = sum(map(len, texts)) + len(texts)
        if size > MAX_CONFIG_BYTES:
            raise UsageError(
                f"{self.at.place}: a value grows over the limit of {MAX_CONFIG_BYTES:,} "
                "characters. Give a run's log, or the job's flags after `--`."
            )
        self.spend(size / _CHARACTERS_PER_STEP + len(texts) / _ENTRIES_PER_STEP)

    def unknown(self, at: Extent | None = None) -> Unknown:
        """Return the unknown for something, such as a program's output, that needs a real run."""
        at = at or self.at
        return Unknown(at.place, at.quote)

    def unsupported(self, at: Extent | None = None) -> Unknown:
        """Return the unknown for something that is outside the subset."""
        return self.unknown(at)._replace(
            cause=OUTSIDE, remedy="rewrite that line in a copy of the file"
        )

    def refusal(self, cause: str = OUTSIDE, at: Extent | None = None) -> CannotFollow:
        """Return the error for a statement that could change the meaning of all that follows."""
        at = at or self.at
        return CannotFollow(
            f"{at.place}: `{at.quote}` {cause}. Change that line in a copy of the file, or give a "
            "run's log or the job's flags after `--`."
        )

    def known(self, text: str, is_decision: bool = True) -> str:
        """Return the text without marks, or raise `Undetermined` if it is not known."""
        for unknown in unknowns(text):
            raise Undetermined(unknown.as_value())
        if is_decision:
            self.note_unset(text)
        return bare(text)

    def is_filled(self, text: str, is_decision: bool = True) -> Truth:
        """Return whether text is not empty."""
        if not (found := unknowns(text)):
            return bool(self.known(text, is_decision))
        for word in text.split():
            kinds = {unknown.kind for unknown in unknowns(word)}
            if Doubt.CONDITION not in kinds and (bare(word) or Doubt.WORD in kinds):
                return True
        return found[0].as_value()

    def note_unset(self, text: str) -> None:
        """Remember that a decision took the unset variables in this text to be empty."""
        for unset in unset_in(text):
            self.notes.unset[unset.variable] = self.notes.unset.pop(unset.variable, unset)

    def get(self, name: str, at: Extent | None = None) -> ShellVariable | None:
        """Return a variable, or None if it is certain that nothing has set or unset it."""
        if (variable := self.state.variables.get(name)) is not None:
            return variable
        if _OF_BASH.fullmatch(name):
            return ShellVariable().lost(self.unknown(at))
        if marks_a_secret(name):
            cause = "is a secret, and so is not taken from the environment"
            return scalar(self.unknown(at)._replace(variable=name, cause=cause).mark)
        if _OF_SCHEDULERS.fullmatch(name):
            unknown = self.unknown(at)._replace(
                variable=name, cause="a scheduler or a launcher sets"
            )
            return scalar(unknown.marked(Doubt.OPTIONAL_WORD))
        if self.state.unread and name.isidentifier():
            return ShellVariable().lost(self.state.unread._replace(variable=name))
        return None

    def text_of(self, key: str) -> str:
        """Return the value of a plain variable, or an empty string if it is unset."""
        return "".join(self.state.variables.get(key, ShellVariable()).elements[:1])

    def put(self, key: str, variable: ShellVariable | None) -> None:
        """Replace a variable. With None, it is as if nothing had ever set the variable."""
        self.written.append(key)
        if variable is None:
            self.state.variables.pop(key, None)
        else:
            self.check_size(variable.elements)
            self.state.variables[key] = variable

    @property
    def arguments(self) -> tuple[str, ...]:
        """The positional parameters."""
        return self.state.variables[ARGUMENTS].elements

    def set_arguments(self, words: Iterable[str]) -> None:
        """Replace the positional parameters."""
        self.put(ARGUMENTS, ShellVariable(tuple(words), is_array=True))

    def forget(self, unknown: Unknown) -> None:
        """Make every variable unknown, except those that the user's environment supplies."""
        self.spend(len(self.state.variables) / 10)
        for name, variable in list(self.state.variables.items()):
            is_bashs = name in ("BASH_SOURCE", "IFS", "PWD") or not name.isidentifier()
            is_supplied = variable.elements == (self.supplied.get(name),)
            # Errors name the first code that could not be read, since later ones often follow.
            is_lost = self.state.unread and variable == variable.lost(self.state.unread)
            if not (is_bashs or is_supplied or is_lost or variable.is_readonly):
                self.put(name, variable.lost(unknown))
        self.state.unread = self.state.unread or unknown

    def skip_code(self, what: str, unknown: Unknown) -> None:
        """Account for code that runs in this shell but cannot be read. It may set any variable."""
        self.notes.unread.setdefault(what, unknown)
        self.forget(unknown)

    def is_on(self, option: str) -> bool:
        """Return whether it is certain that an option such as `-e` is on."""
        return self.text_of(option) == "on"

    def has_usual_ifs(self) -> bool:
        """Return whether words are split at white space, as they are by default."""
        return self.state.variables["IFS"].elements in ((), (USUAL_IFS,))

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

    def environment(self) -> dict[str, str]:
        """Return the variables that the script has exported."""
        variables = self.state.variables.items()
        return {k: self.text_of(k) for k, v in variables if v.exported and not v.inherited}

    def make_local(self, name: str) -> None:
        """Arrange for the current function to restore this variable when it returns."""
        key = f"{len(self.scopes)} {name}"
        self.scopes[-1].add(name)
        if key not in self.state.variables:
            self.put(key, self.state.variables.get(name) or _NEVER_SET)

    def restore_locals(self) -> None:
        """Bring back the variables that the current function's local ones hide."""
        for name in self.scopes[-1]:
            if hidden := self.state.variables.get(key := f"{len(self.scopes)} {name}"):
                self.put(name, None if hidden is _NEVER_SET else hidden)
                self.put(key, None)

    def write(self, text: str) -> None:
        """Print to standard output."""
        if self.sink:
            self.put(self.sink, scalar(self.text_of(self.sink) + text))

    @contextmanager
    def writing_to(self, sink: str) -> Iterator[None]:
        """Collect what the block prints in the variable with this key."""
        outer, self.sink = self.sink, sink
        try:
            yield
        finally:
            self.sink = outer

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

    def copy_state(self) -> ShellState:
        """Return a copy of the current state."""
        self.spend((len(self.state.variables) + len(self.state.functions)) / _ENTRIES_PER_STEP)
        return self.state.copy()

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


_NEVER_SET = ShellVariable()
"""What a local variable hides if there was no such variable. It is compared by identity."""
