"""Performs bash's expansions, which turn a word as written into the words that a command gets."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from ..unknown import Doubt, Unknown, as_text, bare, count_marks, shortened, unknowns
from .arithmetic import calculate
from .context import ShellContext
from .parameters import Piece, expand_parameter, unsplit
from .state import before_joining
from .store import Undetermined
from .syntax import (
    Calculation,
    Characters,
    DoubleQuoted,
    Expansion,
    OpaquePart,
    Part,
    Substitution,
    Word,
    has_braces,
)
from .word_parser import MAY_ASSIGN

_BRACES = re.compile(r"\{(?:(-?[1-9]\d{0,8}|0)\.\.(-?[1-9]\d{0,8}|0)|([^{},]*(?:,[^{},]*)+))\}")
_WILDCARD = re.compile(r"[*?]|\[[^\[]*\]")
_NOT_A_FILE = re.compile(r"--.*|\[[\w,.-]+\]|(?=.*[\[(|EtM])[][()\d*+,|\\/'\"EtmLMGD-]+")
"""Megatron's flags, lists and patterns of layers, such as `[0]*2+[1]*30`. No file has such a name,
so bash passes them on as they are."""
_WORDS_PER_STEP = 20
_MARKS_PER_STEP = 50


class _Field(NamedTuple):
    text: str = ""
    unquoted: str = ""
    """The parts of the text that are outside quotes."""
    has_quotes: bool = False


def expand_words(shell: ShellContext, words: Iterable[Word]) -> list[str]:
    """Expand words and split them, as for a command's arguments."""
    made: list[str] = []
    for word in (each for written in words for each in _without_braces(shell, written)):
        fields = _fields(shell, pieces_of(shell, word))
        shell.spend(len(fields) / _WORDS_PER_STEP)
        for field in fields:
            if field.has_quotes or bare(field.text) or unknowns(field.text):
                made.append(_finished(shell, field))
            elif field.text:
                # The word vanishes. A flag that thereby loses its value keeps the reason.
                shell.note_unset(field.text)
                if made and re.fullmatch(r"--[^=\s]+", made[-1]):
                    made[-1] += field.text
    shell.check_size(made)
    return made


def expand_text(shell: ShellContext, word: Word) -> str:
    """Expand a word into one string without splitting it, as for an assignment."""
    pieces = pieces_of(shell, word)
    if any(piece.starts_word for piece in pieces) and not shell.has_usual_ifs():
        return shell.unsupported().mark
    return as_text(unsplit(pieces))


def pieces_of(shell: ShellContext, word: Word, quoted: bool = False) -> list[Piece]:
    """Expand a word, without splitting it yet."""
    pieces = [piece for part in word for piece in _expand(shell, part, quoted)]
    shell.check_size([piece.text for piece in pieces])
    shell.spend(sum(count_marks(piece.text) for piece in pieces) / _MARKS_PER_STEP)
    for index, (piece, following) in enumerate(pairwise(pieces)):
        if not following.starts_word:
            pieces[index] = piece._replace(text=before_joining(piece.text, following.text))
    return pieces


def _expand(shell: ShellContext, part: Part, quoted: bool) -> list[Piece]:
    try:
        match part:
            case Characters():
                return [Piece(part.text, quoted or part.quoted)]
            case DoubleQuoted():
                pieces = pieces_of(shell, part.parts, quoted=True)
                if any(isinstance(inner, Expansion) and inner.is_list for inner in part.parts):
                    # `"$@"` gives no word if there are no arguments.
                    has_word = any(p.is_element or bare(p.text) or unknowns(p.text) for p in pieces)
                    return pieces if has_word else []
                return [Piece("", quoted=True), *pieces]
            case Expansion():
                return expand_parameter(shell, part, quoted, partial(pieces_of, shell))
            case Calculation():
                text = calculate(shell, expand_text(shell, part.expression), part.at)
            case Substitution():
                text = as_text(shell.output_of(partial(shell.substitute, part.body)).rstrip("\n"))
            case OpaquePart():
                if part.may_assign:
                    shell.forget(shell.unsupported(part.at))
                text = shell.unsupported(part.at).mark
    except Undetermined as error:
        is_list = isinstance(part, Expansion) and part.is_list
        kind = Doubt.WORD if isinstance(part, Calculation) else Doubt.TEXT
        text = error.unknown.marked(Doubt.WORDS if is_list else kind)
    return [Piece(text, quoted, splits=not quoted)]


def _fields(shell: ShellContext, pieces: Sequence[Piece]) -> list[_Field]:
    fields = [_Field()]
    for piece in pieces:
        for index, text in enumerate(_split(shell, piece.text) if piece.splits else [piece.text]):
            if index or piece.starts_word:
                fields.append(_Field())
            before = fields[-1]
            unquoted = before.unquoted + ("" if piece.quoted else text)
            fields[-1] = _Field(before.text + text, unquoted, before.has_quotes or piece.quoted)
    return fields


def _split(shell: ShellContext, text: str) -> list[str]:
    """Split at white space. If the script has changed `IFS`, only text without it is known."""
    if shell.has_usual_ifs():
        return re.split(r"[ \t\n]+", text)
    if unknowns(separators := shell.text_of("IFS")) or set(bare(text)) & set(separators):
        unknown = shell.unsupported()._replace(cause="splits words while IFS is changed")
        return [unknown.mark]
    return [text]


def _finished(shell: ShellContext, field: _Field) -> str:
    """Return a field as a word, whose marks say whether it may really be several words."""
    text = field.text
    is_pattern = _WILDCARD.search(field.unquoted) and not shell.is_on("-f")
    if is_pattern and (shell.text_of("-nullglob") or not _NOT_A_FILE.fullmatch(bare(text))):
        cause, remedy = (
            "is a pattern for the names of files",
            "list those files in a copy of the script (or quote it, if it is no pattern)",
        )
        unknown = Unknown(shell.at.place, shortened(text), "", Doubt.VALUES, cause, remedy)
        return unknown.mark
    for unknown in unknowns(field.unquoted):
        if unknown.kind is Doubt.TEXT:
            kind = Doubt.VALUES if bare(text).strip("'\"") else Doubt.WORDS
            text = text.replace(unknown.mark, unknown.marked(kind))
        elif unknown.kind is Doubt.OPTIONAL_WORD and not bare(text):
            text = text.replace(unknown.mark, unknown.marked(Doubt.VALUES))
    return text


def _without_braces(shell: ShellContext, word: Word) -> list[Word]:
    """Expand `{a,b}` and `{1..4}`, if the braces hold only plain text."""
    if not has_braces(word):
        return [word]
    plain = [part.text if isinstance(part, Characters) and not part.quoted else "" for part in word]
    index = next(n for n, text in enumerate(plain) if "{" in text)
    found = _BRACES.match(plain[index], plain[index].index("{"))
    before = word[index - 1] if index and plain[index].startswith("{") else None
    # In `$A{1,2}` the variables are A1 and A2.
    if not found or (isinstance(before, Expansion) and before.is_bare):
        is_plain = all(isinstance(part, Characters) for part in word)
        return [(OpaquePart(shell.at, not is_plain and bool(MAY_ASSIGN.search(shell.at.text))),)]
    if found[3] is None:
        first, last = int(found[1]), int(found[2])
        shell.spend(abs(last - first))
        step = 1 if first <= last else -1
        choices = list(map(str, range(first, last + step, step)))
    else:
        choices = found[3].split(",")
        shell.spend(len(choices))
    start, end = plain[index][: found.start()], plain[index][found.end() :]
    words = ((*word[:index], Characters(start + c + end), *word[index + 1 :]) for c in choices)
    return [each for word in words for each in _without_braces(shell, word)]
