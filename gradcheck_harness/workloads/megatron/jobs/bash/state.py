"""What a script's variables hold at one point."""

from dataclasses import dataclass, field

from ..unknown import Unknown

Value = dict[str, str]
"""An array's elements by their index or key. A plain variable is element 0."""


@dataclass
class State:
    variables: dict[str, Value] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    arguments: list[str] | None = None
    """A function's. Those of the script itself are unknown."""

    def copy(self) -> "State":
        variables = {name: dict(value) for name, value in self.variables.items()}
        return State(variables, set(self.exported), self.arguments and list(self.arguments))

    def environment(self) -> dict[str, str]:
        exported = ((name, v) for name, v in self.variables.items() if name in self.exported)
        return {name: value["0"] for name, value in exported if "0" in value}


def as_array(elements: list[str]) -> Value:
    return {str(index): element for index, element in enumerate(elements)}


def either(first: State, second: State, condition: Unknown) -> State:
    """Return the state after one of two branches. Words that only one has bear the condition."""
    mark = condition._replace(is_condition=True).mark
    merged = State(exported=first.exported | second.exported, arguments=first.arguments)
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
