"""Interprets further code in the same shell: a sourced file, or the text that `eval` gets."""

import re
from pathlib import Path
from typing import NamedTuple

from ..files import read_text
from ..unknown import Unknown, as_written, bare, unknowns, unset_in, without_unset
from .context import ShellContext
from .folders import local_path, output_key
from .parser import parse
from .state import ARGUMENTS, Truth, scalar
from .syntax import CommandList, SourceText

TOOLS = ("conda", "mamba", "micromamba", "module", "ml", "spack")
"""Environment managers. They count as programs, although a shell function starts each of them."""
_OF_TOOLS = re.compile(r"(^|/)(activate|(conda|mamba)\.sh|init/(ba)?sh)$|^/etc/profile")
_TOOL_HOOK = re.compile(rf"\S*\b({'|'.join(TOOLS)})['\"]? shell\b")
_CHARACTERS_PER_STEP = 200


class LoadedScript(NamedTuple):
    """A script that is about to be interpreted."""

    path: str
    """What its `$0` or `$BASH_SOURCE` is."""
    text: str
    block: CommandList


def parsed_text(shell: ShellContext, text: str) -> CommandList:
    """Parse code that the script has put together, such as the argument of `eval`."""
    shell.spend(len(text) / _CHARACTERS_PER_STEP)
    for word in text.split():
        for unknown in unknowns(word) if re.search("[;&|#]", bare(word)) else ():
            if unknown.is_condition:
                raise shell.refusal(f"runs other commands depending on `{unknown.source}`")
    # An unset variable's mark must not hide a keyword, so it stays only beside a flag.
    parts = re.split(r"(--[\w-]+[ =]*\S*)", text)
    parts[::2] = map(without_unset, parts[::2])
    shell.note_unset(text)
    return parse(SourceText("".join(parts), shell.at.place))


def load(shell: ShellContext, name: str) -> LoadedScript | None:
    """Return the script in a file, or None if the file is not here."""
    if (key := output_key(shell, name)) in shell.state.variables:
        return LoadedScript(name, shell.text_of(key), parsed_text(shell, shell.text_of(key)))
    if not (path := local_path(shell, name)) or not path.is_file():
        return None
    if path not in shell.parsed:
        text = read_text(path)
        shell.spend(len(text) / _CHARACTERS_PER_STEP)
        shell.parsed[path] = text, parse(SourceText(text, path.name, str(path)))
    is_as_named = Path(shell.text_of("PWD"), bare(name)).exists()
    return LoadedScript(bare(name) if is_as_named else str(path), *shell.parsed[path])


def missing(shell: ShellContext, name: str) -> Unknown:
    """Return the unknown for a script that cannot be read, with the way to supply the script."""
    for unknown in (*unknowns(name), *unset_in(name)):
        if shell.state.unread and unknown.place == shell.state.unread.place:
            return shell.state.unread
        cause = f"needs a file whose path depends on `{unknown.source}`"
        return shell.unknown()._replace(cause=cause, remedy=unknown.supply() or "write its path")
    cause = f"needs the missing file {bare(name)}"
    remedy = "put that file there (an empty one will do if it sets nothing for the job)"
    return shell.unknown()._replace(cause=cause, remedy=remedy)


def source(shell: ShellContext, words: list[str]) -> Truth:
    """Interpret `source FILE ARGUMENTS`."""
    if not words:
        return False
    name, *arguments = words
    if (loaded := load(shell, name)) is None:
        what, unknown = f"source {as_written(name)}", missing(shell, name)
        if _OF_TOOLS.search(bare(name)):
            shell.notes.unread.setdefault(what, unknown)
        else:
            shell.skip_code(what, unknown)
        return unknown
    before = {key: shell.state.variables.get(key) for key in ("BASH_SOURCE", ARGUMENTS, "-set")}
    at = shell.at
    shell.put("BASH_SOURCE", scalar(loaded.path))
    if arguments:
        shell.set_arguments(arguments)

    def finish() -> None:
        shell.put("BASH_SOURCE", before["BASH_SOURCE"])
        if arguments:
            if shell.state.variables.get("-set") != before["-set"]:
                raise shell.refusal("passes arguments to a file that replaces them with `set`", at)
            shell.put(ARGUMENTS, before[ARGUMENTS])

    return shell.until("return", lambda: shell.run(loaded.block), finish)


def skip_unknown_code(shell: ShellContext, unknown: Unknown) -> Truth:
    """Interpret a line of `eval` or of a generated file whose whole text is unknown."""
    if _TOOL_HOOK.match(unknown.source):
        shell.notes.unread.setdefault(unknown.source, unknown)
    elif not unknown.is_condition:
        shell.skip_code(unknown.source, unknown.as_value())
    return unknown.as_value()
