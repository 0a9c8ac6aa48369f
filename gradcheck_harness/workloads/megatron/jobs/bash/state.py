"""The values of a script's variables, and how the values from two branches are merged."""

from dataclasses import dataclass, field

from ..unknown import Unknown

Value = dict[str, str]
"""An array's elements by their index or key. A plain variable is element 0."""


@dataclass
class ShellState:
    """The shell's variables and positional arguments at one point in a script."""

    variables: dict[str, Value] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    arguments: list[str] | None = None
    """The current function's arguments, or None outside a function, where they are unknown."""

    def copy(self) -> "ShellState":
        """Return a copy that can be changed without affecting this state."""
        variables = {name: dict(value) for name, value in self.variables.items()}
        return ShellState(variables, set(self.exported), self.arguments and list(self.arguments))

    def environment(self) -> dict[str, str]:
        """Return the exported variables, as a program would receive them."""
        return {
            name: value["0"]
            for name, value in self.variables.items()
            if name in self.exported and "0" in value
        }


def as_array(elements: list[str]) -> Value:
    """Return the value of an indexed array with these elements."""
    return {str(index): element for index, element in enumerate(elements)}


def either(first: ShellState, second: ShellState, condition: Unknown) -> ShellState:
    """Merge the states after the two branches of a condition that cannot be decided.

    In each variable, the words from the first difference onwards get the condition's mark.
    """
    mark = condition._replace(is_condition=True).mark
    merged = ShellState(exported=first.exported | second.exported, arguments=first.arguments)
    for name in first.variables | second.variables:
        ours, theirs = first.variables.get(name, {}), second.variables.get(name, {})
        if ours == theirs:
            merged.variables[name] = ours
        elif len(ours) <= 1 and len(theirs) <= 1:
            words = _either(ours.get("0", "").split(), theirs.get("0", "").split(), mark)
            merged.variables[name] = {"0": " ".join(words)}
        else:
            merged.variables[name] = as_array(_either([*ours.values()], [*theirs.values()], mark))
    return merged


def _either(ours: list[str], theirs: list[str], mark: str) -> list[str]:
    pairs = enumerate(zip(ours, theirs, strict=False))
    start = next((n for n, (a, b) in pairs if a != b), min(len(ours), len(theirs)))
    rest = [*ours[start:], *theirs[start:]]
    return ours[:start] + [" ".join(word + mark for word in text.split()) for text in rest]
