"""Reads and writes variables and the elements of arrays, given their expanded names."""

from collections.abc import Sequence
from dataclasses import replace

from ..unknown import Doubt, Unknown, as_text, uncounted, unknowns
from .context import ShellContext
from .state import ShellVariable, any_of
from .store import Undetermined
from .syntax import Extent


def counted(elements: Sequence[str]) -> Sequence[str]:
    """Return the elements, or raise `Undetermined` if it is unknown how many there are."""
    if unknown := uncounted("".join(elements)):
        raise Undetermined(unknown.as_value())
    return elements


def find(variable: ShellVariable | None, key: int | str = 0) -> str | None:
    """Return an element, or None if it is not set. A negative index counts from the end."""
    if variable is None:
        return None
    elements = variable.elements
    if variable.keys is not None:
        for unknown in unknowns("".join(variable.keys)):
            raise Undetermined(unknown)
        return elements[variable.keys.index(str(key))] if str(key) in variable.keys else None
    assert isinstance(key, int)
    if key == 0 and not variable.is_array:
        return as_text(elements[0]) if elements else None
    counted(elements[key:] if key < 0 else elements[: key + 1])
    return elements[key] if -len(elements) <= key < len(elements) else None


def unset_mark(shell: ShellContext, name: str, at: Extent) -> str:
    """Return what an unset variable expands to: nothing, but for a mark that names it.

    Under `set -u` the real job must have the variable, so its value is unknown instead.
    """
    unset = Unknown(at.place, f"${name}", name, Doubt.UNSET)
    unset = unset._replace(cause="was not given" if name.isdecimal() else "is not set")
    if name in at.origin.assigned_names:
        remedy = "give the arguments (--arg) or variables that make the script set it"
        unset = unset._replace(cause="the script has not set by then", remedy=remedy)
    return (unset.as_value() if shell.is_on("-u") else unset).mark


def element(shell: ShellContext, name: str, at: Extent) -> str:
    """Return what `$name` expands to."""
    text = find(shell.get(name, at))
    return unset_mark(shell, name, at) if text is None else text


def store(shell: ShellContext, name: str, variable: ShellVariable) -> None:
    """Write a new value, as the variable's attributes and the shell's options allow."""
    if variable.is_readonly:
        raise shell.refusal(f"changes {name}, which is read-only")
    if variable.converted_by:
        variable = variable.lost(variable.converted_by)
    if all_exported := shell.text_of("-a"):
        exported = any_of(variable.exported, next(iter(unknowns(all_exported)), True))
        variable = replace(variable, exported=exported)
    shell.put(name, replace(variable, inherited=False) if variable.inherited else variable)


def lose(shell: ShellContext, name: str, unknown: Unknown) -> None:
    """Make a variable's value unknown."""
    store(shell, name, shell.state.variables.get(name, ShellVariable()).lost(unknown))


def assign(shell: ShellContext, name: str, text: str, key: int | str = 0) -> None:
    """Set a plain variable, or one element of an array."""
    old = shell.state.variables.get(name, ShellVariable())
    if key == 0 and not old.is_array:
        store(shell, name, replace(old, elements=(text,)))
        return
    try:
        is_new = find(old, key) is None
        if old.keys is None and is_new and key != len(old.elements):
            raise Undetermined(shell.unsupported())  # The array would have a gap.
    except Undetermined as error:
        lose(shell, name, error.unknown)
        return
    elements, keys = list(old.elements), old.keys
    if is_new:
        elements.append(text)
        keys = None if keys is None else (*keys, str(key))
    else:
        elements[int(key) if keys is None else keys.index(str(key))] = text
    store(shell, name, replace(old, elements=tuple(elements), keys=keys, is_array=True))
