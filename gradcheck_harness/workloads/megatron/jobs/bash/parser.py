"""Parses the statements of a bash script.

The grammar accepts only what it can parse as bash does. A parser for editors would not do, since it
recovers from what it does not understand, and then gives a wrong tree without an error.
"""

import re
from collections.abc import Callable

from .syntax import (
    AndOr,
    AssignmentWord,
    Brackets,
    Calculation,
    CaseStatement,
    Characters,
    CommandList,
    DoubleQuoted,
    Expansion,
    Extent,
    ForLoop,
    FunctionDefinition,
    IfStatement,
    Negation,
    OpaquePart,
    Pipe,
    Predicate,
    Redirected,
    Redirection,
    SimpleCommand,
    SourceText,
    Statement,
    Subshell,
    Unreadable,
    WhileLoop,
    Word,
    has_braces,
    literal,
)
from .word_parser import MAY_ASSIGN, NAME, WORD_END, BadSyntax, WordParser

DECLARING = ("export", "local", "declare", "typeset", "readonly")
OUTSIDE = "is outside the subset of bash that is read"
_END = r"(?=[ \t\n;&|<>()]|\\\n\s|\Z)"
_CLOSER = rf"(?:then|elif|else|fi|do|done|esac|\}}){_END}|\)|;[;&]|\Z"
_REDIRECTION = r"([0-9]*)(<<<|<<-?|&>>?|>>|[<>]&|>\||<>|[<>](?!\())"
_PLACEHOLDER = r"<[^<>()\n]+>[^\s;)]*"
"""Text such as `<your path>`, which a template leaves for its user to replace."""


class StatementParser(WordParser):
    """A recursive-descent parser for one script."""

    def __init__(self, origin: SourceText) -> None:
        super().__init__(origin)
        self._documents: list[tuple[Redirection, str]] = []
        """The here-documents whose bodies begin on the next line, with their delimiters."""

    def whole(self) -> CommandList:
        """Parse the script. As in bash, a syntax error matters only if the script gets to it."""
        statements: list[Statement] = []
        try:
            self._statements(statements)
            if self.position < len(self.text):
                raise BadSyntax(self.position)
        except BadSyntax as error:
            offset = min(error.args[0], len(self.text.rstrip()) - 1)
            line = Extent(self.origin, self.text.rfind("\n", 0, offset) + 1, len(self.text))
            cause = "cannot be read as bash. Check the quotes and brackets there"
            statements.append(Unreadable(line, cause))
        return CommandList(statements)

    def block(self) -> CommandList:
        return CommandList(self._statements([]))

    def _statements(self, statements: list[Statement]) -> list[Statement]:
        self._skip_lines()
        while not self.sees(_CLOSER):
            start, statement = self.position, self._and_or(self._pipeline, r"&&|\|\|")
            if self.take("&"):
                statement = Subshell(self.since(start), statement, in_background=True)
            elif not (self.take(r";(?![;&])") or self.sees(rf"\n|{_CLOSER}")):
                raise BadSyntax(self.position)
            self._skip_lines()
            statements.append(statement)
        return statements

    def _skip_blanks(self) -> None:
        self.take(r"(?:[ \t]+|\\\n)*(?:#.*)?")

    def _skip_lines(self) -> None:
        self._skip_blanks()
        while self.take("\n"):
            documents, self._documents = self._documents, []
            for redirection, delimiter in documents:
                redirection.target = self._document(redirection.operator, delimiter)
            self._skip_blanks()

    def _document(self, operator: str, delimiter: str) -> Word:
        start, tabs = self.position, r"\t*" if operator == "<<-" else ""
        last_line = re.escape(re.sub(r"['\"\\]", "", delimiter))
        end = re.compile(rf"(?m)^{tabs}{last_line}$|\Z").search(self.text, start)
        assert end
        body, self.position = re.sub(rf"(?m)^{tabs}", "", self.text[start : end.start()]), end.end()
        if re.search(r"['\"\\]", delimiter):
            return (Characters(body, quoted=True),)
        inner = StatementParser(SourceText(body, self.origin.place(start)))
        try:
            return (DoubleQuoted(inner.quoted_text("", "$`\\")),)
        except BadSyntax:
            return (OpaquePart(self.since(start)),)

    def _keyword(self, words: str) -> str:
        self._skip_blanks()
        return self.take(rf"(?:{words}){_END}")

    def _block_until(self, keyword: str, opened: int) -> CommandList:
        block = self.block()
        self.expect(keyword, opened)
        return block

    def _required_word(self) -> Word:
        self._skip_blanks()
        if not (word := self.word()):
            raise BadSyntax(self.position)
        self._skip_blanks()
        return word

    def _and_or(self, operand: Callable[[], Statement], operators: str) -> Statement:
        first, rest = operand(), []
        while operator := self.take(operators):
            self._skip_lines()
            rest.append((operator, operand()))
        return AndOr(first, rest) if rest else first

    def _pipeline(self) -> Statement:
        self._keyword("time(?: +-p)?")
        if self._keyword("!"):
            return Negation(self._pipeline())
        start, stages = self.position, [self._command()]
        while self.take(r"\|&|\|(?!\|)"):
            self._skip_lines()
            stages.append(self._command())
        return Pipe(self.since(start), stages) if stages[1:] else stages[0]

    def _command(self) -> Statement:
        start = self.position
        if header := self.take(r"function[ \t]+[\w.:-]+(?:[ \t]*\([ \t]*\))?|[\w.:-]+[ \t]*\( *\)"):
            self._skip_lines()
            name = re.findall(r"[\w.:-]+", header)[-1]
            return FunctionDefinition(self.since(start), name, self._command())
        if (compound := self._compound(start)) is None:
            return self._simple_command()
        redirections: list[Redirection] = []
        while self._redirection(redirections):
            pass
        return Redirected(compound, redirections) if redirections else compound

    def _compound(self, start: int) -> Statement | None:
        if self.take(r"\(\("):
            expression = self.expression("")
            self.expect(r"\)\)", start)
            return Calculation(self.since(start), expression)
        if self.take(r"\("):
            block = self._block_until(r"\)", start)
            return Subshell(self.since(start), block)
        match keyword := self._keyword(r"\{|\[\[|if|case|for|while|until|select|coproc"):
            case "{":
                return self._block_until(r"\}", start)
            case "[[":
                test = self._disjunction()
                self.expect(r"\]\]", start)
                return Brackets(self.since(start), test)
            case "if":
                return self._if(start)
            case "case":
                return self._case(start)
            case "for":
                return self._for(start)
            case "while" | "until":
                condition = self.block()
                at, body = self.since(start), self._loop_body(start)
                return WhileLoop(at, condition if keyword == "while" else Negation(condition), body)
            case "select":
                self._for(start)
                return Unreadable(self.since(start), OUTSIDE)
            case "coproc":
                self._command()
                return Unreadable(self.since(start), OUTSIDE)
        return None

    def _if(self, start: int) -> IfStatement:
        branches = [(self._block_until("then", start), self.block())]
        while self._keyword("elif"):
            branches.append((self._block_until("then", start), self.block()))
        otherwise = self.block() if self._keyword("else") else CommandList([])
        self.expect("fi", start)
        return IfStatement(branches, otherwise)

    def _case(self, start: int) -> CaseStatement:
        subject, at = self._required_word(), self.since(start)
        self._skip_lines()
        self.expect(f"in{_END}", start)
        self._skip_lines()
        items: list[tuple[list[Word], Statement]] = []
        while not self._keyword("esac"):
            self.take(r"\(")
            patterns = [self._required_word()]
            while self.take(r"\|"):
                patterns.append(self._required_word())
            self.expect(r"\)", start)
            body, end = self.block(), self.position
            falls_through = "&" in self.take(";;&|;&|;;")
            items.append(
                (patterns, Unreadable(self.since(end), OUTSIDE) if falls_through else body)
            )
            self._skip_lines()
        return CaseStatement(at, subject, items)

    def _for(self, start: int) -> Statement:
        self._skip_blanks()
        if self.take(r"\(\("):
            parts = []
            for closer, if_blank in ((";", "0"), (";", "1"), (r"\)\)", "0")):
                self.take(r"\s*")
                expression = self.expression(";") or (Characters(if_blank),)
                self.expect(closer, start)
                parts.append(Calculation(self.since(start), expression))
            loop = WhileLoop(self.since(start), parts[1], self._loop_body(start), parts[2])
            return AndOr(parts[0], [(";", loop)])
        name = self.expect(NAME)
        self._skip_lines()
        words: list[Word] = [(DoubleQuoted((Expansion(self.since(start), "@"),)),)]
        if self._keyword("in"):
            words = []
            self._skip_blanks()
            while not self.sees(r"[;\n]"):
                words.append(self._required_word())
        return ForLoop(self.since(start), name, words, self._loop_body(start))

    def _loop_body(self, start: int) -> CommandList:
        self.take(r"[ \t]*;")
        self._skip_lines()
        self.expect(f"do{_END}", start)
        return self._block_until("done", start)

    def _disjunction(self) -> Statement:
        return self._and_or(lambda: self._and_or(self._predicate, "&&"), r"\|\|")

    def _predicate(self) -> Statement:
        self._skip_lines()
        start = self.position
        if self._keyword("!"):
            return Negation(self._predicate())
        if self.take(r"\("):
            test = self._disjunction()
            self.expect(r"\)", start)
        else:
            operator = self._keyword("-[a-zA-Z]")
            operands = [self._required_word()]
            if not operator and (
                operator := self._keyword("==?|!=|=~|-[a-z]{2}") or self.take("[<>]")
            ):
                operands.append(self._regex() if operator == "=~" else self._required_word())
            test = Predicate(self.since(start), operator or "-n", tuple(operands))
        self._skip_lines()
        return test

    def _regex(self) -> Word:
        self._skip_blanks()
        word, depth = self.word(" \t\n()"), 0
        while bracket := self.take(r"[() ]" if depth else r"\("):
            depth += {"(": 1, ")": -1}.get(bracket, 0)
            word += (Characters(bracket), *self.word(" \t\n()"))
        return word

    def _simple_command(self) -> SimpleCommand:
        start = end = self.position
        assignments: list[AssignmentWord] = []
        words: list[Word | AssignmentWord] = []
        redirections: list[Redirection] = []
        declares = False
        while True:
            if self._redirection(redirections):
                pass
            elif (declares or not words) and (assignment := self._assignment()):
                if words and has_braces(assignment.value):  # Only here does bash expand them.
                    at = assignment.at
                    assignment = assignment._replace(
                        value=(OpaquePart(at, bool(MAY_ASSIGN.search(at.text))),)
                    )
                (words if words else assignments).append(assignment)
            elif word := self.word():
                declares = declares or (not words and literal(word) in DECLARING)
                words.append(word)
            elif end == start:
                raise BadSyntax(start)
            else:
                return SimpleCommand(
                    Extent(self.origin, start, end), assignments, words, redirections
                )
            end = self.position

    def _redirection(self, redirections: list[Redirection]) -> bool:
        self._skip_blanks()
        if not (found := self.sees(_REDIRECTION)):
            return False
        self.position = found.end()
        self._skip_blanks()
        start = self.position
        redirections.append(Redirection(found[1], found[2], self.word()))
        if start == self.position:
            raise BadSyntax(start)
        if found[2] in ("<<", "<<-"):
            self._documents.append((redirections[-1], self.since(start).text))
        return True

    def _subscript(self) -> Word | None:
        """Parse `[...]`, if an equals sign follows it."""
        start = self.position
        if self.sees(r"\[.{0,200}\]\+?=") and self.take(r"\["):
            subscript = self.word("]\n")
            if self.take(r"\](?=\+?=)"):
                return subscript
        self.position = start
        return None

    def _assignment(self) -> AssignmentWord | None:
        start = self.position
        name = self.take(NAME)
        subscript = self._subscript() if name else None
        if not (name and (operator := self.take(r"\+?="))):
            self.position = start
            return None
        if not self.take(r"\("):
            value = self._placeholder() or self.word(is_assigned=True)
            return AssignmentWord(self.since(start), name, subscript, operator == "+=", value)
        elements = []
        self._skip_lines()
        while not self.take(r"\)"):
            if (key := self._subscript()) is not None:
                self.expect("=")
            word = self._placeholder() or self.word(WORD_END, is_assigned=key is not None)
            if key is None and not word:
                raise BadSyntax(self.position if self.position < len(self.text) else start)
            elements.append((key, word))
            self._skip_lines()
        if subscript is not None or not self.sees(_END):
            raise BadSyntax(start)
        return AssignmentWord(self.since(start), name, None, operator == "+=", (), elements)

    def _placeholder(self) -> Word:
        start = self.position
        return (DoubleQuoted((OpaquePart(self.since(start)),)),) if self.take(_PLACEHOLDER) else ()


def parse(origin: SourceText) -> CommandList:
    """Return the statements of a script."""
    return StatementParser(origin).whole()
