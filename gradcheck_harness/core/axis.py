"""The declaration of an axis, which is one setting that a case can vary.

The axis's flag, config key, report column, id part and help text all follow from its declaration.
So do its row in docs/axes.md, the values that a hunt draws, and the values that shrinking tries.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .values import COUNT, Kind

Role = Literal["shape", "size", "feature", "graphing"]
"""`shape`: the pipeline. `size`: what scales or seeds the numbers. `feature`: what both runs do.
`graphing`: what only the graphed run sees, so that cases differing in it share one eager run."""

ROLE_TITLES: dict[Role, str] = {
    "shape": "The pipeline",
    "feature": "What both runs do",
    "graphing": "Graphing",
    "size": "Sizes and numbers",
}

Rules = Mapping[str, Callable[[Any], object]]
"""Maps each reason to a predicate that tells whether the reason applies to a case.

In a `needs_gpu` reason, `{value}` stands for the axis's value.
"""


@dataclass(frozen=True)
class Axis:
    """One thing that a case can vary."""

    default: Any
    kind: Kind
    role: Role
    help: str
    details: str = ""
    """What the manual adds to the help, in Markdown."""
    ownership: Literal["", "implied", "required"] = ""
    """Whether a value on this axis implies its workload, and whether that workload requires one."""
    replaces: Sequence[str] = ()
    """The axes whose values in a config are dropped when a flag sets this one."""
    expands: Callable[[Mapping[str, list[Any]]], list[Any]] | None = None
    """Returns this axis's values from a grid's values, with words such as `all` spelled out."""
    applies: Callable[[Any], bool] | None = None
    """Tells whether the axis affects a case. If it does not, the case holds the default."""
    refuses: Rules = field(default_factory=dict)
    """The combinations that would misuse TE on any device."""
    needs_gpu: Rules = field(default_factory=dict)
    draws: Sequence[Any] | None = None
    """The values that a hunt draws, where they are not the kind's choices."""
    always_drawn: bool = False
    """Whether each drawn case gets a value. Other axes leave their default only now and then."""
    plainest: Any = None
    """The value at which shrinking ends, where that is not the default."""
    shrinks: Callable[[Any], Iterable[Any]] | None = None
    """Returns the simpler values to try for a case.

    By default, shrinking tries only the simplest value, because a value in between could trigger a
    different defect.
    """
    escapes: Sequence[Any] | None = None
    """The values to try as workarounds, where they are not the kind's choices."""

    @property
    def simplest(self) -> Any:
        """The value at which shrinking ends."""
        return self.default if self.plainest is None else self.plainest

    @property
    def is_unset_by_default(self) -> bool:
        """Whether the default means "no value", as an empty string or a count of 0 does."""
        return self.default in ("", ()) or (self.default == 0 and self.kind is COUNT)

    def drawn_values(self) -> Sequence[Any]:
        """Return the values that a hunt draws from."""
        return self.kind.choices if self.draws is None else self.draws

    def simpler_values(self, case: Any) -> Iterable[Any]:
        """Return the values that shrinking tries in place of the case's own."""
        return [self.simplest] if self.shrinks is None else self.shrinks(case)

    def workarounds(self) -> Sequence[Any]:
        """Return the values that are tried to make a failing case pass."""
        return self.kind.choices if self.escapes is None else self.escapes


def axis(default: object, kind: Kind, role: Role, help: str, **more: Any) -> Any:
    """Declare a field of `Case`. The keywords are the other fields of `Axis`."""
    return field(default=default, metadata={"axis": Axis(default, kind, role, help, **more)})


def refined(inherited: Axis, **changes: Any) -> Any:
    """Redeclare a field of `Case` in a subclass, with other rules or another default."""
    declared = replace(inherited, **changes)
    return field(default=declared.default, metadata={"axis": declared})


def axis_in(key: str) -> str:
    """Return the axis of a grid's key, which is an axis's name or `NAME.part`."""
    return key.partition(".")[0]


def fewer(count: int) -> list[int]:
    """Return a few counts below this one, for shrinking."""
    return sorted({n for n in (1, 2, count // 2, count - 1) if 0 < n < count})


def below(size: int, *sizes: int) -> list[int]:
    """Return those of the sizes that are smaller than `size`."""
    return [smaller for smaller in sizes if smaller < size]


def never(_: object) -> tuple[()]:
    """Return no simpler value, for an axis that is never shrunk."""
    return ()
