"""Interprets assignments, and the builtins that declare, export and unset variables."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .....core.redaction import marks_a_secret
from ..unknown import Doubt, bare, unknowns
from .arithmetic import integer
from .context import ShellContext
from .state import ShellVariable, Truth, before_joining
from .store import Undetermined
from .syntax import AssignmentWord, Word
from .variables import assign, find, lose, store
from .word_parser import NAME
from .words import expand_text, expand_words

EXPORTED_FUNCTION = "-function:"
"""The start of the key of the variable that is set once `export -f` has named a function."""


class Binding(NamedTuple):
    """An assignment whose words are expanded."""

    name: str
    value: str | list[str] | dict[str, str] | None
    """None if the variable is only declared."""
    appends: bool = False
    subscript: str | None = None


def expanded(shell: ShellContext, node: AssignmentWord) -> Binding:
    """Expand the words of an assignment."""

    def text(word: Word | None) -> str:
        return expand_text(shell, word or ())

    if node.elements is None:
        value = text(node.value)
        if not node.appends and node.subscript is None:
            value = _or_stand_in(shell, node.name, value)
        subscript = None if node.subscript is None else text(node.subscript)
        return Binding(node.name, value, node.appends, subscript)
    if all(key is None for key, _ in node.elements):
        return Binding(node.name, expand_words(shell, (w for _, w in node.elements)), node.appends)
    if any(key is None for key, _ in node.elements):
        return Binding(node.name, [shell.unsupported(node.at).marked(Doubt.WORDS)], node.appends)
    return Binding(node.name, {text(k): text(w) for k, w in node.elements}, node.appends)


def _or_stand_in(shell: ShellContext, name: str, value: str) -> str:
    """Replace a wholly unknown value by the user's, or else note that the user can give one."""
    found = [] if bare(value) else unknowns(value)
    if not found or any(unknown.is_condition for unknown in found) or marks_a_secret(name):
        return value
    if name in shell.stand_ins:
        return shell.stand_ins[name]
    if found[1:] or found[0].supply():
        return value
    return found[0]._replace(remedy=f"give its result with `-- {name}=VALUE`").mark


def bind(shell: ShellContext, binding: Binding) -> None:
    """Carry out an assignment."""
    name, value, appends, subscript = binding
    old = (shell.get(name) if appends else shell.state.variables.get(name)) or ShellVariable()
    try:
        if isinstance(value, str):
            key = 0 if subscript is None else _key(shell, old, subscript)
            before = before_joining(find(old, key) or "", value) if appends else ""
            assign(shell, name, before + value, key)
            if subscript is not None:
                shell.put(name, replace(shell.state.variables[name], is_array=True))
        elif isinstance(value, list):
            if old.keys is not None and value:
                raise Undetermined(shell.unsupported())
            elements = (*old.elements, *value) if appends else tuple(value)
            keys = old.keys if appends or old.keys is None else ()
            store(shell, name, replace(old, elements=elements, keys=keys, is_array=True))
        elif value is not None:
            bind(shell, Binding(name, [], appends))
            for subscript, text in value.items():
                bind(shell, Binding(name, text, subscript=subscript))
    except Undetermined as error:
        lose(shell, name, error.unknown)


def _key(shell: ShellContext, variable: ShellVariable, subscript: str) -> int | str:
    if variable.keys is None:
        return integer(shell, subscript, shell.at)
    if not (key := shell.known(subscript)):
        raise shell.refusal("has an empty subscript")
    return key


def declare(shell: ShellContext, keyword: str, operands: Sequence[str | Binding]) -> Truth:
    """Interpret `export`, `local`, `declare`, `typeset` or `readonly`."""
    switches, rest = "", list(operands)
    while rest and isinstance(rest[0], str) and rest[0].startswith(("-", "+")):
        switches += shell.known(str(rest.pop(0))).lstrip("-")
    if not set(switches) <= set("fnp" if keyword == "export" else "aAfFgilprux"):
        raise shell.refusal()
    if set(switches) & set("fFp"):
        for name in rest if keyword == "export" or "x" in switches else ():
            shell.put(f"{EXPORTED_FUNCTION}{name}", ShellVariable())
        shell.write(shell.unknown().mark)
        return shell.unknown()
    if keyword == "local" and not shell.scopes:
        return False
    switches += {"export": "gx", "readonly": "gr"}.get(keyword, "")
    for operand in rest:
        binding = _parsed(shell, operand) if isinstance(operand, str) else operand
        if binding is None:
            continue
        is_hidden = any(binding.name in scope for scope in shell.scopes)
        if "g" in switches and is_hidden and keyword not in ("export", "readonly"):
            raise shell.refusal()
        _declare(shell, binding, switches)
    return True


def _parsed(shell: ShellContext, word: str) -> Binding | None:
    """Return the assignment in an operand that was made by expansion, as in `export "$A=1"`."""
    name, equals, value = word.partition("=")
    for unknown in unknowns(name):
        shell.skip_code(shell.at.quote, unknown.as_value())
        return None
    if found := re.fullmatch(rf"({NAME})(\+?)", bare(name)):
        if value.startswith("("):
            raise shell.refusal()
        return Binding(found[1], value if equals else None, bool(found[2]))
    if "[" in name:
        raise shell.refusal()
    return None


def _declare(shell: ShellContext, binding: Binding, switches: str) -> None:
    name = binding.name
    variable = shell.get(name) or ShellVariable()
    is_new_local = f"{len(shell.scopes)} {name}" not in shell.state.variables
    if shell.scopes and "g" not in switches and is_new_local:
        if variable.is_readonly:
            raise shell.refusal(f"changes {name}, which is read-only")
        shell.make_local(name)
        variable = ShellVariable(exported=variable.exported)
    if "A" in switches and variable.keys is None:
        is_replaced = not binding.appends and isinstance(binding.value, list | dict)
        if variable.elements and not (is_replaced and not variable.is_array):
            variable = replace(variable, keys=()).lost(shell.unsupported())
        else:
            variable = replace(variable, elements=(), keys=())
    shell.put(
        name,
        replace(
            variable,
            is_array=variable.is_array or "a" in switches.lower(),
            exported="n" not in switches if "x" in switches else variable.exported,
            inherited=False,
            converted_by=shell.unsupported()
            if set(switches) & set("ilu")
            else variable.converted_by,
        ),
    )
    bind(shell, binding)
    if "r" in switches:
        shell.put(name, replace(shell.state.variables[name], is_readonly=True))


def unset(shell: ShellContext, words: list[str]) -> Truth:
    """Interpret `unset`."""
    switch = words.pop(0) if words[:1] in (["-f"], ["-v"]) else ""
    for word in words:
        for unknown in unknowns(word):
            shell.forget(unknown.as_value())
        name, bracket, _ = bare(word).partition("[")
        variable = shell.state.variables.get(name, ShellVariable())
        if name.startswith("-"):
            raise shell.refusal()
        if switch == "-f" or (
            not switch and not variable.elements and name in shell.state.functions
        ):
            shell.state.functions.pop(name, None)
        elif variable.is_readonly or not name.isidentifier():
            continue
        elif bracket or any(name in scope for scope in shell.scopes[:-1]):
            # Removing an element leaves a gap, and removing a caller's local uncovers another.
            lose(shell, name, shell.unsupported())
        else:
            shell.put(name, ShellVariable())
    return True
