"""Holds a script's variables, known or not, and counts the work on them against the limits."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .....core.errors import UsageError
from .....core.limits import MAX_CONFIG_BYTES, MAX_SHELL_STEPS
from .....core.redaction import marks_a_secret
from ..unknown import Doubt, Unknown, bare, unknowns, unset_in
from .notes import ScriptInput, ScriptNotes
from .parser import OUTSIDE
from .state import ARGUMENTS, ShellState, ShellVariable, Truth, scalar
from .syntax import Extent, SourceText

USUAL_IFS = " \t\n"
_OF_SCHEDULERS = re.compile(
    r"(SLURMD?|PBS|LSB|SGE|PJM|COBALT|FLUX|OMPI_COMM|PMIX?|PET|TORCHELASTIC|KUBERNETES)_\w+|"
    r"(LOCAL_|NODE_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|JOB_ID|NHOSTS|NSLOTS"
)
_OF_BASH = re.compile(
    r"BASH\w*|S?RANDOM|SECONDS|EPOCH\w+|LINENO|FUNCNAME|PIPESTATUS|SHELLOPTS|SHLVL|DIRSTACK|"
    r"(E?U|PP)ID|GROUPS|HOST(NAME|TYPE)|(OS|MACH)TYPE|[_$!-]"
)
CHARACTERS_PER_STEP = 50_000
_ENTRIES_PER_STEP = 2_000
_NEVER_SET = ShellVariable()
"""What a local variable hides if there was no such variable. It is compared by identity."""


class Undetermined(Exception):
    """Abandons an expression or a command whose result cannot be known."""

    def __init__(self, unknown: Unknown) -> None:
        self.unknown = unknown


class CannotFollow(UsageError):
    """The shell does something after which none of its further commands can be known."""


class ShellStore:
    """The variables and the output of a shell. `context.ShellContext` adds the flow of control."""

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
        self.written: list[str] = []
        """The key of every write so far. It tells which variables a stretch of code changed."""
        self.scopes: list[set[str]] = []
        """The local names of each function that is running."""
        self.sink = ""
        """The key of the variable that collects standard output, if anything does."""
        self._steps = 0.0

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
        self.spend(size / CHARACTERS_PER_STEP + len(texts) / _ENTRIES_PER_STEP)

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

    def copy_state(self) -> ShellState:
        """Return a copy of the current state."""
        self.spend((len(self.state.variables) + len(self.state.functions)) / _ENTRIES_PER_STEP)
        return self.state.copy()
