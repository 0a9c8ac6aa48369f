"""Interprets simple commands: follows those that change variables, and records those with flags."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from .....core.errors import UsageError
from ..files import read_text
from ..unknown import Unknown, as_written, bare, marks
from .conditions import Test, Truth
from .flow import Flow, Leave, catching
from .state import ShellState
from .words import source

_SHELLS = ("bash", "sh", "sbatch", "srun", "docker", "singularity", "apptainer", "ssh")
_PRINTERS = ("echo", "printf", "cat", "tee", "grep", "pkill", "pgrep")
_SETS_UP_TOOLS = re.compile(r"(activate|rc|profile|conda\.sh|mamba\.sh)$|^/etc/|/modules?/")
_ONE_ASSIGNMENT = re.compile(r"""(\s*(?:export |local )?\w+=)(?!\()((?:[^;&'"\\]|"[^"]*")+)""")
_MOST_UNREAD_VALUES = 30
_SUCCEED = ("true", ":", "cd", "pushd", "popd", "mkdir", "echo", "printf")


class Command(NamedTuple):
    """A command that the script would run, with its words expanded."""

    place: str
    words: list[str]
    environment: dict[str, str]
    outer: list[str]
    """The words of the enclosing commands, such as the `srun` in `srun bash -c '...'`."""


class Shell(Flow):
    """Interprets a script, and collects the commands that could be its Megatron launch."""

    def __init__(self, path: Path, environment: Mapping[str, str]) -> None:
        super().__init__()
        own = {"0": str(path), "BASH_SOURCE": str(path), "PWD": str(Path.cwd())}
        self.state = ShellState(
            {name: {"0": text} for name, text in {**environment, **own}.items()}
        )
        self.commands: list[Command] = []
        """The commands that pass flags to a program."""
        self.taken_as_unset = {}
        self.unread: dict[str, str] = {}
        """The place of each `source` whose file could not be read."""
        self._folder, self._file, self._fixed_place = path.parent, path.name, ""
        self._assigned: set[str] = set()
        self._outer: list[str] = []
        self._printed: list[str] | None = None

    def read(self, text: str) -> Truth:
        """Interpret bash source in the current state, and return whether it succeeds."""
        self._assigned |= set(re.findall(r"(?m)(?:^|[\s;])(\w+)\+?=(?!\"?\$\{?\1\b\}?\"?$)", text))
        return self.run(self._parsed(text))

    def _parsed(self, text: str) -> Node:
        """Return the syntax tree of bash source.

        A one-line assignment that does not parse, such as `DATA=<your path>`, is not an error. Its
        value becomes unknown.
        """
        parser = Parser(Language(tree_sitter_bash.language()))
        # Remove comments in backticks, because the parser misses their closing backtick.
        lines = re.sub(r"`\s*#[^`\n]*`", "", text).split("\n")
        for left in range(_MOST_UNREAD_VALUES, -1, -1):
            root = parser.parse("\n".join([*lines, ""]).encode()).root_node
            broken = next((n for n in _descendants(root) if n.is_error or n.is_missing), None)
            if broken is None:
                return root
            row = min(broken.start_point.row, len(lines) - 1)
            found = _ONE_ASSIGNMENT.fullmatch(lines[row])
            if not left or not found or marks(found[2]):
                break
            lines[row] = found[1] + Unknown(self._place(broken), found[2].strip()[:80]).mark
        raise UsageError(
            f"{self._place(broken or root)}: this cannot be read as bash: "
            f"`{as_written(lines[row]).strip()[:60]}`. Check the quotes and brackets there, or "
            "give the job's flags after `--`."
        )

    def follow(self, text: str) -> None:
        """Interpret a whole script, until it ends or exits."""
        with suppress(Leave):
            self.read(text)

    def unknown(self, node: Node, variable: str = "") -> str:
        """Return a mark that records the node's place and its first line of source."""
        written = as_written(source(node)).strip().splitlines()[0]
        return Unknown(self._place(node), written[:80], variable).mark

    def unset(self, name: str, node: Node) -> str:
        """Return an empty string if the script sets the variable elsewhere, or else a mark."""
        if name in self._assigned or name in self.state.variables:
            return ""
        if not name.isidentifier():
            return "" if self.state.arguments is not None else self.unknown(node)
        return self.unknown(node, name)

    def output(self, substitution: Node) -> str:
        """Interpret a command substitution in a subshell, and return what it prints, or a mark."""
        outer, self._printed = self._printed, []
        try:
            with self.subshell():
                self.run(*substitution.children)
            printed = "".join(self._printed).rstrip("\n")
        finally:
            self._printed = outer
        piped = any(n.type in ("pipeline", "file_redirect") for n in substitution.children)
        return self.unknown(substitution) if piped or "\0" in printed else printed

    def command(self, node: Node, redirects: Sequence[Node] = ()) -> Truth:
        """Interpret a simple command: a function call, a builtin, or a program to record."""
        redirects = [*redirects, *node.children_by_field_name("redirect")]
        # The parser mistakes the arguments after a redirection for further targets of it.
        late = [word for r in redirects for word in r.children_by_field_name("destination")[1:]]
        arguments = [*node.children_by_field_name("argument"), *late]
        words = self.words(*node.children_by_field_name("name"), *arguments)
        name, document = bare(words[0]) if words else "", self._here_document(redirects)
        if name == "test":
            return Test(self, node, arguments).truth()
        if name.startswith("--") and not marks(words[0]):
            raise UsageError(
                f"{self._place(node)}: {name} begins a command of its own. The line before it "
                "needs a backslash as its very last character, and no comment may come between."
            )
        # The assignments in front of a command apply only to that command.
        assignments = [child for child in node.children if child.type == "variable_assignment"]
        with self.subshell() if assignments else nullcontext():
            self.state.exported |= {self.assign(assignment) for assignment in assignments}
            if name in self.functions:
                return self.call(self.functions[name], words[1:])
            self._note(node, words, document)
        if self._printed is not None and not any(r.type == "file_redirect" for r in redirects):
            self._printed.append(self._print(node, name, words[1:], document))
        return self._builtin(node, name, words[1:], document)

    def _builtin(self, node: Node, name: str, arguments: list[str], document: str | None) -> Truth:
        """Apply the effect of a shell builtin, and return whether the command succeeds."""
        match name:
            case "exit" if not self.commands and not self.in_doubt:
                pass  # Assume a check of the arguments or the machine that the real launch passes.
            case "exit" | "return" | "break" | "continue":
                raise Leave(name)
            case "false" | "getopts":
                return False
            case "eval":
                with self._placed(self._file, self._place(node)):
                    return self.read(" ".join(arguments))
            case "source" | "." if arguments:
                self._source(node, arguments[0])
            case "let":
                values = [self.arithmetic(text, node) for text in arguments]
                return self.truth_of(values[-1] if values else "0")
            case "shift" if self.state.arguments:
                count = arguments[0] if arguments else "1"
                del self.state.arguments[: int(count) if count.isdecimal() else 1]
            case "set" if {"-a", "+a", "allexport"} & set(arguments):
                self.exports_all = not arguments[0].startswith("+")
            case "read" | "mapfile" | "readarray" | "printf" if (
                name != "printf" or "-v" in arguments
            ):
                text = document if name == "read" and "-d" in arguments else None
                for variable in filter(str.isidentifier, arguments):
                    self.state.variables[variable] = {"0": text or self.unknown(node)}
        return name in _SUCCEED or self.undecided(node)

    def _print(self, node: Node, name: str, arguments: list[str], document: str | None) -> str:
        """Return what a command prints, or a NUL character if that cannot be known."""
        plain = [word for word in arguments if word not in ("-n", "-e", "-f", "-P", "--")]
        match name:
            case "echo":
                return " ".join(plain) + ("" if "-n" in arguments else "\n")
            case "cat" if document is not None:
                return document
            case "expr" if ":" not in arguments:
                return self.arithmetic(" ".join(arguments), node)
            case "seq" if len(plain) == 2 and re.fullmatch(r"\d{1,3} \d{1,3}", " ".join(plain)):
                return "\n".join(map(str, range(int(plain[0]), int(plain[1]) + 1)))
            case "dirname" | "realpath" | "readlink" if len(plain) == 1 and not marks(*plain):
                return str(
                    Path(plain[0]).parent if name == "dirname" else Path(plain[0]).absolute()
                )
            case "cd" if len(plain) == 1:
                self.state.variables["PWD"] = {"0": plain[0]}
            case "pwd":
                return self.state.variables["PWD"].get("0", "")
        return "" if name in ("cd", "return", "exit", "shift", "let", "true", ":") else "\0"

    def _note(self, node: Node, words: list[str], document: str | None) -> None:
        """Record a command that has flags, or interpret the script that it passes to a shell."""
        names = [Path(bare(word)).name for word in words]
        if not words or names[0] in (*_PRINTERS, "eval"):
            return
        scripts = [document] if document and names[0] in _SHELLS else []
        for before, word in zip(["", *words], words, strict=False):
            if re.fullmatch(r"-\w*c|--wrap", before) and not {*_SHELLS}.isdisjoint(names):
                scripts.append(word)
        scripts = [script for script in scripts if "--" in script]
        for script in scripts:
            outer, self._outer = self._outer, [*self._outer, *words]
            with self.subshell(), self._placed(self._file, self._place(node)):
                self.read(script)
            self._outer = outer
        if not scripts and any(word.lstrip().startswith("--") for word in words):
            self.commands.append(
                Command(self._place(node), words, self.state.environment(), self._outer)
            )

    def _source(self, node: Node, name: str) -> None:
        """Interpret a sourced file, unless it only sets up tools such as conda."""
        if _SETS_UP_TOOLS.search(name):
            return
        near = [self._folder / name, Path(name), self._folder / Path(name).name]
        if (path := next(filter(os.path.isfile, near), None)) is None:
            self.unread.setdefault(as_written(name), self._place(node))
            return
        with self._placed(path.name, ""), catching("return"):
            self.read(read_text(path))

    def _here_document(self, redirects: Sequence[Node]) -> str | None:
        parts = {child.type: child for redirect in redirects for child in redirect.children}
        if "heredoc_body" not in parts:
            return None
        if re.search(r"['\"\\]", source(parts["heredoc_start"])):
            return source(parts["heredoc_body"])
        return "".join(piece.text for piece in self.interpolated(parts["heredoc_body"], r"$`\\"))

    @contextmanager
    def _placed(self, file: str, fixed_place: str) -> Iterator[None]:
        """Attribute the code in the block to `file`, or to the one line `fixed_place` if given."""
        outer, self._file, self._fixed_place = (self._file, self._fixed_place), file, fixed_place
        try:
            yield
        finally:
            self._file, self._fixed_place = outer

    def _place(self, node: Node) -> str:
        return self._fixed_place or f"{self._file}, line {node.start_point.row + 1}"


def _descendants(node: Node) -> Iterator[Node]:
    """Yield the descendants that contain a syntax error, innermost first, and then the node."""
    for child in node.children:
        if child.has_error:
            yield from _descendants(child)
    yield node
