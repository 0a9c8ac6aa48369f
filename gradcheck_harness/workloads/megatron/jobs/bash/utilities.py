"""Computes the output of the few programs with which launch scripts make paths and numbers."""

import os
import re
from collections.abc import Callable
from pathlib import PurePosixPath

from ..unknown import Doubt, as_text, bare, uncounted, unknowns, without_unset
from .arithmetic import calculate
from .context import ShellContext
from .folders import absolute, contents, local_path
from .store import Undetermined

Utility = Callable[[ShellContext, list[str], str | None], str | None]
"""Takes the shell, the arguments and the input. Returns the output, or None if it is unknown."""

_NUMBER = r"(?:0|-?[1-9][0-9]{0,17})"
_CLASSES = {"[:upper:]": "A-Z", "[:lower:]": "a-z", "[A-Z]": "A-Z", "[a-z]": "a-z"}


def formatted(shell: ShellContext, words: list[str]) -> str:
    """Return what `printf` prints, if its format has only `%s`, `%d`, `\\n` and plain text."""
    template, *values = (words[1:] if words[:1] == ["--"] else words) or ["%"]
    parts = re.split(r"(%[sd%]|\\[nt])", without_unset(template))
    slots = sum(part in ("%s", "%d") for part in parts)
    if re.search(r"^-|[%\\]", "".join(parts[::2]) if parts[0] else " " + "".join(parts[::2])):
        return shell.unsupported().mark
    for unknown in (*unknowns(template), *filter(None, map(uncounted, values))):
        return unknown.as_value().mark
    printed, rest = [], values[::-1]
    while True:
        for part in parts:
            if part in ("%s", "%d"):
                value = rest.pop() if rest else "0" if part == "%d" else ""
                is_plain = part == "%s" or re.fullmatch(_NUMBER, value)
                printed.append(value if is_plain else shell.unsupported().mark)
            else:
                printed.append({"%%": "%", "\\n": "\n", "\\t": "\t"}.get(part, part))
        shell.check_size(printed)
        if not (rest and slots):
            return "".join(printed)


def _echo(shell: ShellContext, words: list[str], _: str | None) -> str | None:
    switches = ""
    while words and re.fullmatch("-[neE]+", without_unset(words[0])):
        switches, words = switches + words[0], words[1:]
    text = as_text(" ".join(words))
    return None if "e" in switches and "\\" in text else text + ("" if "n" in switches else "\n")


def _cat(shell: ShellContext, words: list[str], stdin: str | None) -> str | None:
    return contents(shell, words[0]) if len(words) == 1 else None if words else stdin


def _count_lines(shell: ShellContext, words: list[str], stdin: str | None) -> str | None:
    return f"{shell.known(stdin).count(chr(10))}\n" if words == ["-l"] and stdin else None


def _pwd(shell: ShellContext, words: list[str], _: str | None) -> str | None:
    return _real_path(shell, ["."], None) if words == ["-P"] else f"{shell.text_of('PWD')}\n"


def _only_path(shell: ShellContext, words: list[str]) -> str | None:
    names = words[1:] if words[:1] == ["--"] else words
    return shell.known(names[0]) if len(names) == 1 and not names[0].startswith("-") else None


def _dirname(shell: ShellContext, words: list[str], _: str | None) -> str | None:
    if (path := _only_path(shell, words)) is None:
        return None
    folder = path.rstrip("/").rpartition("/")[0].rstrip("/")
    return f"{folder or ('/' if path.startswith('/') else '.')}\n"


def _basename(shell: ShellContext, words: list[str], _: str | None) -> str | None:
    has_suffix = len(words) == 2 and words[0] != "--"
    if not (path := _only_path(shell, words[:1] if has_suffix else words)):
        return None
    name = path.rstrip("/").rpartition("/")[2] or "/"
    return f"{name.removesuffix(shell.known(words[1]) if has_suffix else '') or name}\n"


def _real_path(shell: ShellContext, words: list[str], _: str | None) -> str | None:
    if not (name := _only_path(shell, [w for w in words if not re.fullmatch("-[emP]+", w)])):
        return None
    path = local_path(shell, name)
    return f"{os.path.realpath(path) if path else PurePosixPath(absolute(shell, name))}\n"


def _readlink(shell: ShellContext, words: list[str], _: str | None) -> str | None:
    return _real_path(shell, words[1:], None) if words[:1] in (["-f"], ["-e"], ["-m"]) else None


def _expr(shell: ShellContext, words: list[str], _: str | None) -> str | None:
    text = shell.known("\0".join(words))
    if not re.fullmatch(rf"{_NUMBER}(\0[-+*/%]\0{_NUMBER})+", text) or re.search("[/%]\0000", text):
        return None
    return calculate(shell, text.replace("\0", " "), shell.at) + "\n"


def _seq(shell: ShellContext, words: list[str], _: str | None) -> str | None:
    texts = [shell.known(word) for word in words]
    if not 1 <= len(texts) <= 3 or not all(re.fullmatch(_NUMBER, text) for text in texts):
        return None
    *head, last = map(int, texts)
    first, step = [*head, 1, 1][:2]
    numbers = range(first, last + (1 if step > 0 else -1), step or 1)
    shell.spend(len(numbers))
    return "".join(f"{number}\n" for number in numbers) if step else None


def _tr(shell: ShellContext, words: list[str], stdin: str | None) -> str | None:
    if stdin is None or not (text := shell.known(stdin)).isascii():
        return None
    match [_CLASSES.get(word, word) for word in words]:
        case ["A-Z", "a-z"]:
            return text.lower()
        case ["a-z", "A-Z"]:
            return text.upper()
        case [old, new] if len(old) == len(new) == 1:
            return text.replace(old, new)
    return None


def _one_word(shell: ShellContext, words: list[str], _: str | None) -> str | None:
    is_one = not any(re.search(r"\s|%[cerntx]", bare(word)) for word in words)
    return f"{shell.unknown().marked(Doubt.WORD)}\n" if is_one and words else None


UTILITIES: dict[str, Utility] = {
    "echo": _echo,
    "cat": _cat,
    "wc": _count_lines,
    "pwd": _pwd,
    "dirname": _dirname,
    "basename": _basename,
    "realpath": _real_path,
    "readlink": _readlink,
    "expr": _expr,
    "seq": _seq,
    "tr": _tr,
    "date": _one_word,
}


def run_utility(shell: ShellContext, name: str, words: list[str], stdin: str | None) -> bool | None:
    """Print a utility's output. Return whether it succeeds, or None if that is unknown."""
    try:
        printed = UTILITIES[name](shell, words, stdin)
    except Undetermined as error:
        printed = None
        shell.write(error.unknown.mark)
    else:
        shell.write(shell.unknown().mark if printed is None else printed)
    return True if name == "echo" or (printed is not None and name != "expr") else None
