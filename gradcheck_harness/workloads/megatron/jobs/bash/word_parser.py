"""Parses the words of a bash script: quotes, expansions and command substitutions."""

import re
from abc import ABC, abstractmethod
from functools import cache

from .syntax import (
    Calculation,
    Characters,
    CommandList,
    DoubleQuoted,
    Expansion,
    Extent,
    OpaquePart,
    Part,
    SourceText,
    Substitution,
    Word,
)

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
WORD_END = " \t\n;&|<>()"
MAY_ASSIGN = re.compile(r"\$\{\w+:?=|(\(\(|\[|:)[^}\n]{0,200}(=|\+\+|--)")
"""Finds the expansions that can change a variable, such as `${A:=1}` and `$((n++))`."""
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "e": "\x1b", "\\": "\\", "'": "'", '"': '"'}
_pattern = cache(re.compile)


class BadSyntax(Exception):
    """The text is not bash, or not in the subset. The argument is the offset of the fault."""


class WordParser(ABC):
    """Reads words from a position in a script. A subclass parses the statements in `$(...)`."""

    def __init__(self, origin: SourceText) -> None:
        self.origin, self.text, self.position = origin, origin.text, 0

    @abstractmethod
    def block(self) -> CommandList:
        """Parse statements up to a closing bracket or keyword, or the end of the text."""

    @abstractmethod
    def whole(self) -> CommandList:
        """Parse the entire text."""

    def sees(self, pattern: str) -> re.Match[str] | None:
        """Match a regular expression at the current position."""
        return _pattern(pattern).match(self.text, self.position)

    def take(self, pattern: str) -> str:
        """Consume and return the text that matches a regular expression here, if any does."""
        found = self.sees(pattern)
        self.position = found.end() if found else self.position
        return found[0] if found else ""

    def expect(self, pattern: str, opened: int | None = None) -> str:
        """Consume text that must be here. `opened` is the start of what that text would close."""
        if found := self.take(pattern):
            return found
        is_cut_off = opened is not None and self.position >= len(self.text)
        raise BadSyntax(opened if is_cut_off else self.position)

    def since(self, start: int) -> Extent:
        """Return the text from `start` to the current position."""
        return Extent(self.origin, start, self.position)

    def word(self, ends: str = WORD_END, is_assigned: bool = False) -> Word:
        """Parse text outside quotes, up to one of the characters `ends`.

        In an assigned value, `~` is also expanded after `:`.
        """
        parts: list[Part] = []
        first, is_assigned = self.position, is_assigned or bool(self.sees(rf"{NAME}="))
        while (start := self.position) < len(self.text):
            character = self.text[start]
            if ends == WORD_END and self.sees(r"[<>?*+@!]\("):
                parts.append(self._bracketed())
            elif character in ends:
                break
            elif character == "\\":
                if (escaped := self.take(r"(?s)\\.?")) != "\\\n":
                    parts.append(Characters(escaped[1:] or "\\", quoted=True))
            elif character == "'":
                parts.append(Characters(self.expect("'[^']*'")[1:-1], quoted=True))
            elif character == '"' or self.sees(r'\$"'):
                parts.append(self._double_quoted())
            elif self.sees(r"\$'"):
                parts.append(self._ansi_quoted())
            elif character in "$`":
                parts.append(self._expansion(quoted=False))
            elif character == "~" and (
                start == first or (is_assigned and self.text[start - 1] in "=:")
            ):
                parts.append(self._tilde(ends))
            else:
                plain = rf"(?s).(?:(?![?*+@!]\()[^{re.escape(ends)}\\'\"$`~])*"
                parts.append(Characters(self.take(plain)))
        return _joined(parts)

    def quoted_text(self, ends: str, escapes: str) -> Word:
        """Parse text as within double quotes, in which a backslash escapes only `escapes`."""
        parts: list[Part] = []
        while self.position < len(self.text) and (here := self.text[self.position]) not in ends:
            if here in "$`":
                parts.append(self._expansion(quoted=True))
            elif here == '"' and '"' in escapes:
                parts.append(self._double_quoted())
            elif here == "\\":
                if (pair := self.take(r"(?s)\\.?")) != "\\\n":
                    parts.append(Characters(pair[-1] if pair[-1] in escapes else pair, True))
            else:
                parts.append(Characters(self.take(rf'(?s).[^{re.escape(ends)}$`"\\]*'), True))
        return _joined(parts)

    def expression(self, ends: str) -> Word:
        """Parse arithmetic, up to one of `ends` outside parentheses."""
        parts: list[Part] = []
        depth = 0
        while True:
            parts += self.quoted_text("()" + ("" if depth else ends), '$`"\\')
            if not (bracket := self.take(r"[()]" if depth else r"\(")):
                return tuple(parts)
            depth += 1 if bracket == "(" else -1
            parts.append(Characters(bracket, quoted=True))

    def _double_quoted(self) -> DoubleQuoted:
        start, _ = self.position, self.take(r'\$?"')
        parts = self.quoted_text('"', '$`"\\')
        self.expect('"', start)
        return DoubleQuoted(parts)

    def _ansi_quoted(self) -> Part:
        start, body = self.position, self.expect(r"(?s)\$'(?:[^'\\]|\\.)*'")[2:-1]
        if not _ESCAPES.keys() >= set(re.findall(r"(?s)\\(.)", body)):
            return OpaquePart(self.since(start))
        return Characters(re.sub(r"\\(.)", lambda match: _ESCAPES[match[1]], body), quoted=True)

    def _tilde(self, ends: str) -> Part:
        start = self.position
        if self.take(rf"~(?=[/{re.escape(ends)}]|\Z)"):
            return DoubleQuoted((Expansion(self.since(start), "HOME"),))
        self.take(r"~[\w+-]*")
        return OpaquePart(self.since(start))

    def _bracketed(self) -> OpaquePart:
        """Skip a process substitution, or an extended pattern such as `@(a|b)`."""
        start = self.position
        if self.take(r".\(")[0] in "<>":
            self.block()
        else:
            self.expression("")
        self.expect(r"\)", start)
        return OpaquePart(self.since(start))

    def _expansion(self, quoted: bool) -> Part:
        start = self.position
        if self.sees("`"):
            escaped = r'\\([$`\\"])' if quoted else r"\\([$`\\])"
            body = re.sub(escaped, r"\1", self.expect(r"(?s)`(?:[^`\\]|\\.)*`")[1:-1])
            inner = SourceText(body, self.origin.place(start))
            return Substitution(self.since(start), type(self)(inner).whole())
        if opening := self.take(r"\$\(\(|\$\["):
            expression = self.expression("]" if opening == "$[" else "")
            self.expect(r"\]" if opening == "$[" else r"\)\)", start)
            return Calculation(self.since(start), expression)
        if self.take(r"\$\("):
            block = self.block()
            self.expect(r"\)", start)
            return Substitution(self.since(start), block)
        if self.take(r"\$\{"):
            return self._braced(start, quoted)
        if self.sees(rf"\${NAME}\\\n\w"):
            raise BadSyntax(start)  # The variable's name continues on the next line.
        if name := self.take(rf"\$(?:{NAME}|[0-9@*#?$!-])"):
            return Expansion(self.since(start), name[1:])
        return Characters(self.take(r"\$"), quoted)

    def _braced(self, start: int, quoted: bool) -> Part:
        """Parse the rest of `${...}`."""
        prefix = self.take(r"[#!](?=[\w@*])")
        name = self.take(rf"{NAME}|[0-9]+|[@*#?$!-]")
        subscript = None
        if name.isidentifier() and self.take(r"\["):
            subscript = self.word("]")
            self.expect(r"\]", start)
        operands = []
        if operator := self.take(r":?[-=+?]"):
            operands.append(self.quoted_text("}", '$`"\\}') if quoted else self.word("}"))
        elif operator := self.take(r"##?|%%?"):
            operands.append(self.word("}"))
        elif operator := self.take(r"//(?!/)|/[#%]|/(?!/)"):
            operands += [self.word("/}"), self.word("}") if self.take("/") else ()]
        elif operator := self.take(":"):
            operands += [self.expression(":}"), *([self.expression("}")] if self.take(":") else [])]
        else:
            operator = self.take(r"\^\^?|,,?")
        is_understood = name and self.sees("}") and not (prefix == "#" and operator)
        self.word("}")
        self.expect("}", start)
        at = self.since(start)
        if is_understood:
            return Expansion(at, name, subscript, prefix, operator, tuple(operands))
        return OpaquePart(at, may_assign=bool(MAY_ASSIGN.search(at.text)))


def _joined(parts: list[Part]) -> Word:
    """Join neighbouring runs of unquoted text, which a line continuation may have separated."""
    joined: list[Part] = []
    for part in parts:
        match joined[-1:], part:
            case [Characters(before, False)], Characters(text, False):
                joined[-1] = Characters(before + text)
            case _:
                joined.append(part)
    return tuple(joined)
