"""Formatting an excerpt as the text of a script."""

import ast
import re
from collections.abc import Iterator, Mapping

from .cut import Excerpt

_AIMED_LINES = 100
_WIDTH = 100
_DEFINITION = re.compile(r" *def\b")
_COMPOUND = re.compile(r" *(if|for|with|def)\b")


def render(excerpt: Excerpt, title: str, environment: Mapping[str, str]) -> str:
    """Return the script's source.

    The script sets the environment variables before it imports torch or TE, because TE reads some
    of them as it loads.
    """
    settings = ", ".join(f"{name}={value!r}" for name, value in environment.items())
    blocks = [
        [f'"""{title}"""', "import os", f"os.environ.update({settings})"],
        sorted(excerpt.imports, key=lambda line: (line.split()[1], line)),
        list(_assignments(excerpt.constants)),
        *([_text(definition)] for definition in excerpt.definitions.values()),
        [*(f"{k} = {text}" for k, text in excerpt.computed.items()), *map(_text, excerpt.body)],
    ]
    lines = "\n\n".join("\n".join(block) for block in blocks).splitlines()
    return "\n".join(_tightened(lines)) + "\n"


def _assignments(constants: Mapping[str, str]) -> Iterator[str]:
    """Yield lines that each set as many constants as fit."""
    line: dict[str, str] = {}
    for name, text in sorted(constants.items(), key=lambda constant: len(constant[1])):
        if line and len(", ".join([*line, *line.values(), name, text])) >= _WIDTH:
            yield f"{', '.join(line)} = {', '.join(line.values())}"
            line = {}
        line[name] = text
    yield f"{', '.join(line)} = {', '.join(line.values())}"


def _text(node: ast.AST) -> str:
    """Return the node's source, with each function's summary as a comment on its `def` line."""
    # The summary is stored as a type comment, the only kind of comment that `ast.unparse` writes.
    text = ast.unparse(ast.fix_missing_locations(node))
    return re.sub(r"(?m)^( *def .*:) # type: ", r"\1  # ", text)


def _tightened(lines: list[str]) -> list[str]:
    """Shorten the script until it has `_AIMED_LINES` lines, or as far as possible.

    Blank lines go first. Then each block of one short statement moves onto its header's line.
    """
    for number in reversed(range(len(lines))):
        if len(lines) > _AIMED_LINES and not lines[number]:
            del lines[number]
    for number in reversed(range(len(lines) - 2)):
        head, only, following = lines[number : number + 3]
        head, mark, comment = head.partition("  # ") if _DEFINITION.match(head) else (head, "", "")
        joined = f"{head} {only.strip()}"
        lone = head.endswith(":") and _depth(following) <= _depth(head)
        fits = len(joined) <= _WIDTH and not _COMPOUND.match(only)
        if len(lines) > _AIMED_LINES and lone and fits:
            lines[number : number + 2] = [joined + mark + comment]
    return lines


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip())
