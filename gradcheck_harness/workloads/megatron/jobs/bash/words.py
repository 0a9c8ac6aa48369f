"""Performs bash's expansions, which turn a word as written into the words that a command gets."""

import glob
import re
from abc import ABC, abstractmethod
from fnmatch import fnmatchcase
from typing import NamedTuple

from tree_sitter import Node

from .....core.errors import UsageError
from .....core.limits import MAX_CONFIG_BYTES
from ..unknown import Unknown, marks, unknowns
from .arithmetic import assigned_names, calculate
from .state import ShellState

_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_CASES = {
    ",,": str.lower,
    "^^": str.upper,
    ",": lambda text: text[:1].lower() + text[1:],
    "^": lambda text: text[:1].upper() + text[1:],
}
_LONGEST_MATCHED = 500  # In characters. A pattern is tried on every substring, which is slow.
_LONGEST_RANGE = 1000


class Piece(NamedTuple):
    """A part of an expanded word, before word splitting."""

    text: str
    quoted: bool = False
    splits: bool = False
    """Whether whitespace in the text separates words."""
    starts_word: bool = False
    """Whether the piece begins a new word, as the later elements of `${array[@]}` do."""


def source(node: Node | None) -> str:
    """Return a node's text as the script writes it, or an empty string for None."""
    return ((node and node.text) or b"").decode()


class Expander(ABC):
    """Expands variables, quotes, arithmetic and command substitutions in the current state."""

    state: ShellState
    taken_as_unset: dict[str, str]
    """The place where each unknown variable was first tested and assumed to be empty."""

    @abstractmethod
    def unknown(self, node: Node, variable: str = "") -> str:
        """Return a mark for this node's value. `variable` is the one that would supply it."""

    @abstractmethod
    def unset(self, name: str, node: Node) -> str:
        """Return the value to use for a variable that is not set at this point."""

    @abstractmethod
    def output(self, substitution: Node) -> str:
        """Return what a command substitution prints, or a mark if that cannot be known."""

    def undecided(self, node: Node) -> Unknown:
        """Return the result for a statement whose success cannot be known."""
        return unknowns(self.unknown(node))[0]

    def words(self, *nodes: Node) -> list[str]:
        """Expand the nodes and split them into words, as for a command's arguments."""
        made: list[str] = []
        for node in nodes:
            is_open = False
            for piece in self._pieces(node):
                parts = re.split(r"[ \t\n]+", piece.text) if piece.splits else [piece.text]
                for index, part in enumerate(parts):
                    is_open = is_open and not index and not piece.starts_word
                    if part or piece.quoted:
                        made.append((made.pop() if is_open else "") + part)
                        is_open = True
        return made

    def text(self, *nodes: Node) -> str:
        """Expand the nodes into one string without word splitting, as for an assignment."""
        pieces = [piece for node in nodes for piece in self._pieces(node)]
        return self.within_limit("".join(f" {p.text}" if p.starts_word else p.text for p in pieces))

    def pattern(self, *nodes: Node) -> str:
        """Expand the nodes into a glob pattern, in which quoted parts match literally."""
        pieces = (piece for node in nodes for piece in self._pieces(node))
        return "".join(glob.escape(p.text) if p.quoted else p.text for p in pieces)

    def interpolated(self, node: Node, escapes: str, trim: int = 0) -> list[Piece]:
        """Expand a node as if it were in double quotes.

        `escapes` lists the characters that a backslash escapes. `trim` is the number of quote
        characters to remove from each end.
        """
        pieces, data, at = [], node.text or b"", trim
        for part in [*_outermost_expansions(node), None]:
            end = part.start_byte - node.start_byte if part else len(data) - trim
            # The parser includes the whitespace before an expansion in the expansion's node.
            end += len(source(part)) - len(source(part).lstrip())
            between = re.sub(rf"\\\n|\\([{escapes}])", r"\1", data[at:end].decode())
            pieces += ([Piece(between)] if between else []) + (self._pieces(part) if part else [])
            at = part.end_byte - node.start_byte if part else at
        return [piece._replace(quoted=True, splits=False) for piece in pieces]

    def arithmetic(self, text: str, node: Node) -> str:
        """Evaluate an arithmetic expression. If it is unknown, so are the variables it assigns."""

        def get(name: str) -> str:
            value = self.state.variables.get(name, {}).get("0")
            return self.unset(name, node) if value is None else value

        def put(name: str, value: str) -> None:
            self.state.variables[name] = {"0": value}

        result = calculate(text.replace('"', ""), get, put) or self.unknown(node)
        for name in assigned_names(text) if marks(result) else ():
            put(name, result)
        return result

    def inner_text(self, node: Node) -> str:
        """Return a node's text with the expansions inside it done."""
        return "".join(piece.text for piece in self.interpolated(node, "$"))

    def within_limit(self, text: str) -> str:
        """Return the text, or raise an error if the script has made it too long."""
        if len(text) > MAX_CONFIG_BYTES:
            raise UsageError(
                f"a value in the script is over the limit of {MAX_CONFIG_BYTES:,} characters. "
                "Give the job's flags after `--`."
            )
        return text

    def _pieces(self, node: Node) -> list[Piece]:
        match node.type:
            case "concatenation" | "command_name" | "translated_string":
                return [piece for child in node.children for piece in self._pieces(child)]
            case "string":
                pieces = self.interpolated(node, r'$`"\\', trim=1)
                return pieces if pieces or "@" in source(node) else [Piece("", quoted=True)]
            case "raw_string":
                return [Piece(source(node)[1:-1], quoted=True)]
            case "ansi_c_string":
                text = source(node)[2:-1].replace("\\n", "\n").replace("\\t", "\t")
                return [Piece(text, quoted=True)]
            case "simple_expansion" | "expansion":
                return self._parameter(node)
            case "command_substitution" if source(node).lstrip().startswith("$(("):
                return [Piece(self.arithmetic(self.inner_text(node).strip()[3:-2], node))]
            case "command_substitution":
                return [Piece(self.output(node), splits=True)]
            case "arithmetic_expansion":
                text = re.sub(r"^\s*\$(\(\(|\[)|(\)\)|\])$", "", self.inner_text(node))
                return [Piece(self.arithmetic(text, node))]
            case "brace_expression":
                low, high = (int(source(number)) for number in node.named_children)
                if 0 <= high - low <= _LONGEST_RANGE:
                    return [Piece(" ".join(map(str, range(low, high + 1))), splits=True)]
            case "process_substitution" | "array":
                pass
            case _:
                parts = re.split(r"\\(.)", source(node).replace("\\\n", ""))
                return [Piece(text, quoted=bool(index % 2)) for index, text in enumerate(parts)]
        return [Piece(self.unknown(node))]

    def _parameter(self, node: Node) -> list[Piece]:
        """Expand `$NAME` or `${...}`, with any default value or modifier."""
        parts = node.children[1 : -1 if node.type == "expansion" else None]
        prefix = source(parts.pop(0)) if len(parts) > 1 and not parts[0].is_named else ""
        if not parts:
            return [Piece(self.unknown(node))]
        name, index = self._reference(parts[0])
        values = self._lookup(name, index, keys=prefix == "!")
        if prefix == "!" and index not in ("@", "*"):
            if not values or marks(*values):
                return [Piece(self.unknown(node))]
            found = re.fullmatch(r"(.*?)(?:\[(.*)\])?", values[0], re.DOTALL)
            assert found
            name, index = found[1], found[2] or "0"
            values = self._lookup(name, index)
        sign, operands = source(parts[1]) if parts[1:] else "", parts[2:]
        if sign.lstrip(":") in ("-", "=", "+"):
            missing = not values or (sign[0] == ":" and values == [""])
            if missing != sign.endswith("+"):
                if sign.endswith("="):
                    self.state.variables[name] = {"0": self.text(*operands)}
                pieces = (piece for operand in operands for piece in self._pieces(operand))
                # An unknown value may be empty, so the result of `${NAME:+word}` is unknown too.
                doubt = [Piece(marks(*values or []))] if sign.endswith("+") else []
                return [*(p._replace(splits=not p.quoted) for p in pieces), *doubt]
            values, sign = [] if sign.endswith("+") else values, ""
        if values is None:
            values = [self.unset(name, node)]
            values = values if values[0] or index not in ("@", "*") else []
        if prefix == "#":
            values = [marks(*values) or str(len(values if index in ("@", "*") else values[0]))]
        elif sign and not sign.endswith("?"):
            values = self._modified(values, index in ("@", "*"), sign, operands, node)
        if "*" in (name, index):
            values = [" ".join(values)]
        return [Piece(text, splits=True, starts_word=n > 0) for n, text in enumerate(values)]

    def _reference(self, node: Node) -> tuple[str, str]:
        if node.type != "subscript":
            return source(node), source(node) if source(node) in ("@", "*") else "0"
        name = source(node.child_by_field_name("name"))
        return name, self.index(name, node)

    def index(self, name: str, subscript: Node) -> str:
        """Return the key that an array subscript selects. A negative index counts from the end."""
        text = self.text(*subscript.children_by_field_name("index"))
        value = self.state.variables.get(name, {})
        if text in ("@", "*") or text in value or not all(map(str.isdigit, value)):
            return text
        number = self.arithmetic(text, subscript)
        return str(len(value) + int(number)) if number.startswith("-") else number

    def _lookup(self, name: str, index: str, keys: bool = False) -> list[str] | None:
        """Return the selected elements of a variable, or its keys, or None if it is not set."""
        arguments = self.state.arguments
        if name == "#":
            return [str(len(arguments or []))]
        if name in ("@", "*"):
            return arguments or []
        if name.isdigit() and name != "0":
            return (arguments or [])[int(name) - 1 :][:1] or None
        if (value := self.state.variables.get(name)) is None:
            return None
        if index in ("@", "*"):
            return [*value] if keys else [*value.values()]
        return [marks(index)] if marks(index) else [value[index]] if index in value else None

    def _modified(
        self, values: list[str], is_array: bool, sign: str, operands: list[Node], node: Node
    ) -> list[str]:
        """Apply a modifier that changes case, takes a slice, or removes or replaces a pattern."""
        cut = next((n for n, o in enumerate(operands) if source(o) == sign[0]), len(operands))
        first, second = operands[:cut], operands[cut + 1 :]
        if mark := marks(*values, self.text(*operands)):
            return [mark]
        if sign in _CASES:
            return list(map(_CASES[sign], values))
        if sign == ":":
            bounds = [self.arithmetic(self.text(*part), node) for part in (first, second) if part]
            if mark := marks(*bounds):
                return [mark]
            start, length = int(bounds[0] if first else 0), int(bounds[-1]) if second else None
            return values[start:][:length] if is_array else [values[0][start:][:length]]
        if sign[0] in "#%/" and all(len(value) <= _LONGEST_MATCHED for value in values):
            pattern, new = self.pattern(*first), self.text(*second)
            if "$" not in pattern:  # The parser misses the expansions in some patterns.
                return [_replaced(value, sign, pattern, new) for value in values]
        return [self.unknown(node)]


def _outermost_expansions(node: Node) -> list[Node]:
    return [
        found
        for child in node.children
        for found in ([child] if child.type in _EXPANSIONS else _outermost_expansions(child))
    ]


def _replaced(text: str, sign: str, pattern: str, new: str) -> str:
    """Apply `${text#pattern}`, `${text%pattern}`, `${text/pattern/new}` or a variant of them."""
    ends = range(len(text) + 1)
    spans = {
        "#": ((0, end) for end in ends),
        "##": ((0, end) for end in reversed(ends)),
        "%": ((start, len(text)) for start in reversed(ends)),
        "%%": ((start, len(text)) for start in ends),
    }
    anywhere = ((start, end) for start in ends for end in reversed(ends[start + 1 :]))
    for start, end in spans.get({"/#": "##", "/%": "%%"}.get(sign, sign), anywhere):
        if fnmatchcase(text[start:end], pattern):
            rest = _replaced(text[end:], sign, pattern, new) if sign == "//" else text[end:]
            return text[:start] + new + rest
    return text
