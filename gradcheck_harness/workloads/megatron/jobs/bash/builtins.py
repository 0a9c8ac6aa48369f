"""Interprets the builtins that change the state of the shell."""

import re
from collections.abc import Callable
from functools import partial

from ..unknown import bare, unknowns, without_unset
from .arithmetic import integer
from .assignments import Binding, bind, declare, unset
from .conditions import test
from .context import ShellContext
from .folders import MOVED, absolute, local_path
from .parser import DECLARING
from .scripts import parsed_text, source
from .state import ARGUMENTS, ShellVariable, Truth, scalar
from .store import USUAL_IFS, Undetermined
from .utilities import formatted
from .variables import assign, counted, lose
from .word_parser import NAME

Builtin = Callable[[ShellContext, list[str], str | None], Truth]
"""Takes the shell, the arguments, and the text of a here-document or a pipe, if there is one."""

_OPTIONS = {
    "errexit": "e",
    "nounset": "u",
    "allexport": "a",
    "noglob": "f",
    # These change no word.
    "xtrace": "x",
    "verbose": "v",
    "errtrace": "E",
    "functrace": "T",
    "monitor": "m",
    "pipefail": "pipefail",
}
_HARMLESS_SHOPTS = re.compile(r"-[suq]+|extglob|dotglob|globstar|huponexit|checkwinsize|hist\w+")
_FOLDERS = "-pushd"
TRAPS_ERRORS = "-trap"
"""The key of the variable that is set once the script has a trap for `ERR`."""


def _set(shell: ShellContext, words: list[str], _: str | None) -> Truth:
    while words and re.fullmatch(r"[-+]\w+", words[0]):
        sign, letters = words[0][0], words.pop(0)[1:]
        for letter in letters:
            option = shell.known(words.pop(0)) if letter == "o" and words else letter
            if (option := _OPTIONS.get(option, option)) not in _OPTIONS.values():
                raise shell.refusal()
            shell.put(f"-{option}", scalar("on" if sign == "-" else ""))
    if words[:1] == ["-"] or (words and not bare(words[0]) and unknowns(words[0])):
        raise shell.refusal()
    if words:
        shell.set_arguments(words[1:] if bare(words[0]) == "--" else words)
        shell.put("-set", ShellVariable((str(len(shell.written)),)))
    return True


def _shopt(shell: ShellContext, words: list[str], _: str | None) -> Truth:
    for word in words:
        if word in ("nullglob", "failglob"):
            shell.put("-nullglob", scalar("on"))
        elif not _HARMLESS_SHOPTS.fullmatch(word):
            raise shell.refusal()
    return shell.unknown()


def _shift(shell: ShellContext, words: list[str], _: str | None) -> Truth:
    try:
        count = shell.known(words[0]) if words else "1"
        if not re.fullmatch("[0-9]{1,9}", count):
            raise shell.refusal()
        if len(counted(shell.arguments[: int(count)])) < int(count):
            return False
    except Undetermined as error:
        shell.put(ARGUMENTS, shell.state.variables[ARGUMENTS].lost(error.unknown))
        raise
    shell.set_arguments(shell.arguments[int(count) :])
    return True


def _jump(keyword: str, shell: ShellContext, words: list[str], _: str | None) -> Truth:
    number = "".join(words[:1])
    if keyword in ("break", "continue"):
        if not re.fullmatch("([1-9][0-9]?)?", number):
            raise shell.refusal()
        shell.leave(keyword, True, int(number or 1))
        return True
    truth = shell.status
    if words:
        is_number = re.fullmatch("-?[0-9]{1,9}", without_unset(number))
        truth = int(is_number[0]) % 256 == 0 if is_number else shell.unknown()
    if keyword == "exit":
        shell.stop(truth)
    shell.leave(keyword, truth)
    return False


def _let(shell: ShellContext, words: list[str], _: str | None) -> Truth:
    truth: Truth = False
    for word in words:
        try:
            truth = integer(shell, word, shell.at) != 0
        except Undetermined as error:
            truth = error.unknown
    return truth


def _change_folder(keyword: str, shell: ShellContext, words: list[str], _: str | None) -> Truth:
    names = [word for word in words if word not in ("--", "-L", "-P")]
    here, stack = shell.text_of("PWD"), (shell.get(_FOLDERS) or ShellVariable()).elements
    if keyword == "popd" and stack and not names and not unknowns("".join(stack)):
        names = [stack[-1]]
    if names == ["-"] and keyword == "cd":
        names = [shell.text_of("OLDPWD") or "-"]
    if keyword != "cd":
        stack = (*stack, here) if keyword == "pushd" else stack[:-1]
        shell.put(_FOLDERS, ShellVariable(stack, is_array=True))
    if keyword != "cd" or "-" in words:
        shell.write(shell.unknown().mark)
    if len(names) != 1 or names[0].startswith(("-", "+")):
        names = [shell.unknown().mark]
    path = local_path(shell, names[0])
    folder = str(path.resolve() if "-P" in words else path) if path else names[0]
    assign(shell, "PWD", absolute(shell, folder))
    assign(shell, "OLDPWD", here)
    shell.put(MOVED, scalar("on"))
    # A folder that this machine lacks may still exist on the cluster.
    return True if path else shell.unknown()


def _read(shell: ShellContext, words: list[str], stdin: str | None) -> Truth:
    """Interpret `read` with the options `-r`, `-a` and `-d ''`, from a here-document."""
    line = " ".join(word or "''" for word in words)
    form = re.fullmatch(rf"(?:-r )?(-r?d '' )?(?:-r )?(?:-r?a ({NAME})|({NAME}(?: {NAME})*))", line)
    separators = shell.state.variables["IFS"].elements or (USUAL_IFS,)
    if not form or stdin is None or (unknowns(stdin) and not form[1]) or unknowns(separators[0]):
        return _sets_unknown("REPLY", shell, words, stdin)
    text, newline, _ = (stdin, "", "") if form[1] else bare(stdin).partition("\n")
    if not (is_raw := re.search(r"(^| )-r", line)):
        text = re.sub(r"\\\n", "", text)
    names, blanks = (form[3] or "").split(), "".join(set(separators[0]) & set(USUAL_IFS))
    text, others = text.strip(blanks), "".join(set(separators[0]) - set(USUAL_IFS))
    if (blanks and others) or ("\\" in text and not is_raw):
        return _sets_unknown("REPLY", shell, words, stdin)
    between = f"[{blanks}]+" if blanks else f"[{re.escape(others)}]" if others else "(?!)"
    fields = re.split(between, text)
    if not fields[-1]:
        fields.pop()
    if form[2]:
        bind(shell, Binding(form[2], fields))
    elif len(fields) > len(names):
        fields = re.split(between, text, maxsplit=len(names) - 1) if names[1:] else [text]
    for name, field in zip(names, [*fields, *[""] * len(names)], strict=False):
        assign(shell, name, field)
    return bool(newline)


def _sets_unknown(implied: str, shell: ShellContext, words: list[str], _: str | None) -> Truth:
    """Make the variables unknown that a builtin names, and those that it sets unasked."""
    unknown = shell.unknown()
    if words and not bare(words[-1]) and unknowns(words[-1]):
        shell.forget(unknown)
    for word in (*implied.split(), *words):
        if name := re.match(rf"(?:-r?[av])?({NAME})(\[|$)", bare(word)):
            lose(shell, name[1], unknown)
    return unknown


def _getopts(shell: ShellContext, words: list[str], stdin: str | None) -> Truth:
    if len(words) != 2 or shell.text_of("OPTIND") != "1" or shell.arguments:
        return _sets_unknown("OPTIND OPTARG", shell, words[1:2], stdin)
    assign(shell, bare(words[1]), "?")
    return False


def _printf(shell: ShellContext, words: list[str], stdin: str | None) -> Truth:
    if not words or not words[0].startswith("-v"):
        shell.write(formatted(shell, words))
    elif words[0] == "-v" and words[2:] and words[1].isidentifier():
        assign(shell, words[1], formatted(shell, words[2:]))
    else:
        _sets_unknown("", shell, words[:2], stdin)
    return True


def _trap(shell: ShellContext, words: list[str], _: str | None) -> Truth:
    signals = {bare(word).upper() for word in words[1:]}
    if signals & {"DEBUG", "RETURN"}:
        raise shell.refusal()
    if "ERR" in signals:
        shell.put(TRAPS_ERRORS, scalar("on"))
    return True


def _command(shell: ShellContext, words: list[str], stdin: str | None) -> Truth:
    if words and words[0].startswith("-"):
        if words[0] not in ("-v", "-V"):
            raise shell.refusal()
        shell.write(shell.unknown().mark)
        return shell.unknown()
    return shell.command(words, stdin, functions=False)


def _exec(shell: ShellContext, words: list[str], stdin: str | None) -> Truth:
    if words:
        shell.leave("exit", shell.command(words, stdin, functions=False))
    return True


def _bracket(shell: ShellContext, words: list[str], _: str | None) -> Truth:
    if words[-1:] != ["]"]:
        shell.known("".join(words[-1:]))
        return False
    return test(shell, words[:-1])


def _refuse(shell: ShellContext, words: list[str], _: str | None) -> Truth:
    raise shell.refusal()


def _declare(keyword: str, shell: ShellContext, words: list[str], _: str | None) -> Truth:
    return declare(shell, keyword, words)


BUILTINS: dict[str, Builtin] = {
    **dict.fromkeys((":", "true"), lambda *_: True),
    "false": lambda *_: False,
    "test": lambda shell, words, _: test(shell, words),
    "[": _bracket,
    "let": _let,
    **{keyword: partial(_declare, keyword) for keyword in DECLARING},
    "unset": lambda shell, words, _: unset(shell, words),
    "read": _read,
    **dict.fromkeys(("mapfile", "readarray"), partial(_sets_unknown, "MAPFILE")),
    "wait": partial(_sets_unknown, ""),
    "getopts": _getopts,
    "printf": _printf,
    "set": _set,
    "shopt": _shopt,
    "shift": _shift,
    "trap": _trap,
    **{name: partial(_jump, name) for name in ("exit", "return", "break", "continue")},
    **{name: partial(_change_folder, name) for name in ("cd", "pushd", "popd")},
    **dict.fromkeys(("source", "."), lambda shell, words, _: source(shell, words)),
    "eval": lambda shell, words, _: shell.run(parsed_text(shell, " ".join(words))),
    **dict.fromkeys(("command", "builtin"), _command),
    "exec": _exec,
    **dict.fromkeys(("enable", "fc", "compgen", "logout"), _refuse),
}
"""Bash's other builtins, such as `ulimit`, change nothing that a script's words depend on."""
