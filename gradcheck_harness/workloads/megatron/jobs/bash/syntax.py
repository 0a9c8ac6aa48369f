"""The syntax tree of a bash script."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..unknown import shortened


class SourceText:
    """The text of a script, and the name by which errors refer to it."""

    def __init__(self, text: str, name: str, path: str = "") -> None:
        """Text such as `eval`'s has no `path`, and its `name` is already a whole place."""
        self.text, self._name, self.path = text, name, path
        self._newlines = [m.start() for m in re.finditer("\n", text)] if path else None

    @cached_property
    def assigned_names(self) -> set[str]:
        """The variables that the text seems to assign somewhere. It serves only for advice."""
        return set(re.findall(r"\b(\w+)=(?![\"']?\$\{?\1\b)", self.text))

    def place(self, offset: int) -> str:
        """Return the file's name and the number of the line that holds this character."""
        if self._newlines is None:
            return self._name
        return f"{self._name}, line {bisect_left(self._newlines, offset) + 1}"


class Extent(NamedTuple):
    """The part of a script that a node was parsed from."""

    origin: SourceText
    start: int
    end: int

    @property
    def place(self) -> str:
        """The file's name and the line's number."""
        return self.origin.place(self.start)

    @property
    def text(self) -> str:
        """All of the text."""
        return self.origin.text[self.start : self.end]

    @property
    def quote(self) -> str:
        """The start of the text, for a message."""
        return shortened(self.text.strip().partition("\n")[0])


class Characters(NamedTuple):
    """Literal text within a word."""

    text: str
    quoted: bool = False


class DoubleQuoted(NamedTuple):
    """The contents of double quotes, or of a here-document."""

    parts: "Word"


class Expansion(NamedTuple):
    """`$NAME`, or `${...}` in one of the forms of the subset."""

    at: Extent
    name: str
    subscript: "Word | None" = None
    prefix: str = ""
    """`#` for a length, or `!` for an indirect reference or an array's keys."""
    operator: str = ""
    operands: "tuple[Word, ...]" = ()

    @property
    def is_list(self) -> bool:
        """Whether it gives a word for each element, even within double quotes."""
        return self.prefix != "#" and "@" in (self.name, literal(self.subscript))

    @property
    def is_bare(self) -> bool:
        """Whether it is written without braces."""
        return not self.at.text.endswith("}")


class Calculation(NamedTuple):
    """`$((...))` within a word, or `((...))` as a statement."""

    at: Extent
    expression: "Word"


class Substitution(NamedTuple):
    """`$(...)`, or the same in backticks."""

    at: Extent
    body: "CommandList"


class OpaquePart(NamedTuple):
    """A part of a word that is outside the subset."""

    at: Extent
    may_assign: bool = False


Part = Characters | DoubleQuoted | Expansion | Calculation | Substitution | OpaquePart
Word = tuple[Part, ...]


class AssignmentWord(NamedTuple):
    """`NAME=word`, `NAME[subscript]+=word` or `NAME=(elements)`."""

    at: Extent
    name: str
    subscript: Word | None
    appends: bool
    value: Word
    elements: "list[tuple[Word | None, Word]] | None" = None
    """For an array, each element's subscript, if it has one, and its word."""


@dataclass
class Redirection:
    """A redirection. The target of a here-document is its body."""

    descriptor: str
    operator: str
    target: Word


class SimpleCommand(NamedTuple):
    """A command's words, with the assignments in front of them."""

    at: Extent
    assignments: list[AssignmentWord]
    words: list[Word | AssignmentWord]
    """Only a builtin such as `export` has assignments among its words."""
    redirections: list[Redirection]


class CommandList(NamedTuple):
    """Statements that run in order."""

    statements: "list[Statement]"


class Subshell(NamedTuple):
    """`(...)`, or a statement that runs in the background."""

    at: Extent
    body: "Statement"
    in_background: bool = False


class Pipe(NamedTuple):
    """Two or more statements joined by `|`."""

    at: Extent
    stages: "list[Statement]"


class Negation(NamedTuple):
    """`! statement`, also within `[[ ]]`."""

    body: "Statement"


class AndOr(NamedTuple):
    """Statements joined by `&&` and `||`, which apply from left to right."""

    first: "Statement"
    rest: "list[tuple[str, Statement]]"


class Predicate(NamedTuple):
    """One comparison within `[[ ]]`."""

    at: Extent
    operator: str
    operands: tuple[Word, ...]


class Brackets(NamedTuple):
    """`[[ ... ]]`."""

    at: Extent
    body: "Statement"


class IfStatement(NamedTuple):
    """`if`, with a condition and a body for itself and for each `elif`."""

    branches: list[tuple[CommandList, CommandList]]
    otherwise: CommandList


class CaseStatement(NamedTuple):
    """`case`, with the patterns and the body of each item."""

    at: Extent
    subject: Word
    items: "list[tuple[list[Word], Statement]]"


class ForLoop(NamedTuple):
    """`for NAME in WORDS`."""

    at: Extent
    name: str
    words: list[Word]
    body: CommandList


class WhileLoop(NamedTuple):
    """`while`, `until`, or the loop of `for ((...))`, whose last expression is `step`."""

    at: Extent
    condition: "Statement"
    body: CommandList
    step: Calculation | None = None


class FunctionDefinition(NamedTuple):
    """`NAME() { ... }`."""

    at: Extent
    name: str
    body: "Statement"


class Redirected(NamedTuple):
    """A compound statement with redirections."""

    body: "Statement"
    redirections: list[Redirection]


class Unreadable(NamedTuple):
    """A statement outside the subset. The script is refused if it gets here."""

    at: Extent
    cause: str


Statement = (
    SimpleCommand
    | CommandList
    | Subshell
    | Pipe
    | Negation
    | AndOr
    | Predicate
    | Brackets
    | Calculation
    | IfStatement
    | CaseStatement
    | ForLoop
    | WhileLoop
    | FunctionDefinition
    | Redirected
    | Unreadable
)


def has_braces(word: Word) -> bool:
    """Return whether brace expansion, as in `{a,b}`, may apply to a word."""
    text = "".join(part.text for part in word if isinstance(part, Characters) and not part.quoted)
    inner = text.partition("{")[2].rpartition("}")[0]
    return "," in inner or ".." in inner


def literal(word: Word | None) -> str | None:
    """Return the text of a word that has neither quotes nor expansions, or else None."""
    if word and len(word) == 1 and isinstance(word[0], Characters) and not word[0].quoted:
        return word[0].text
    return None
