"""The declaration of an axis.

Its flag, config key, column, id part and help follow from it, as do its row in docs/axes.md, the
values that a hunt draws and the steps by which it shrinks.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .values import Kind

Role = Literal["shape", "size", "feature", "graphing"]
"""`shape`: the pipeline. `size`: what scales or seeds the numbers. `feature`: what both runs do.
`graphing`: what only the graphed run sees, so that cases differing in it share one eager run."""

Rules = Mapping[str, Callable[[Any], object]]
"""Reasons, each with the test of a case that calls for it. `{value}` is the axis's value."""


@dataclass(frozen=True)
class Axis:
    default: Any
    kind: Kind
    role: Role
    help: str
    details: str = ""
    """What the manual adds to the help, in Markdown."""
    workloads: Sequence[str] | None = ("stack",)
    """The workloads that read it; None for all."""
    workload_defaults: Mapping[str, Any] = field(default_factory=dict)
    """For the workloads that have a default of their own."""
    applies: Callable[[Any], bool] | None = None
    """Whether it has any effect on a case of those workloads."""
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
    """The simpler values to try for a case. Without it, shrinking goes straight to the simplest:
    a value in between could slip into another defect."""
    escapes: Sequence[Any] | None = None
    """The values to try as workarounds, where they are not the kind's choices."""

    @property
    def simplest(self) -> Any:
        return self.default if self.plainest is None else self.plainest

    def default_for(self, workload: str) -> Any:
        return self.workload_defaults.get(workload, self.default)

    def has_effect(self, case: Any) -> bool:
        """Where it has none, a case holds the default."""
        if self.workloads is not None and case.workload not in self.workloads:
            return False
        return self.applies is None or self.applies(case)

    def drawn_values(self) -> Sequence[Any]:
        return self.kind.choices if self.draws is None else self.draws

    def simpler_values(self, case: Any) -> Iterable[Any]:
        return [self.simplest] if self.shrinks is None else self.shrinks(case)

    def workarounds(self) -> Sequence[Any]:
        return self.kind.choices if self.escapes is None else self.escapes


def axis(default: object, kind: Kind, role: Role, help: str, **more: Any) -> Any:
    """Declare a field of `Case`. The keywords are the other fields of `Axis`."""
    return field(default=default, metadata={"axis": Axis(default, kind, role, help, **more)})


def fewer(count: int) -> list[int]:
    return sorted({n for n in (1, 2, count // 2, count - 1) if 0 < n < count})


def below(size: int, *sizes: int) -> list[int]:
    return [smaller for smaller in sizes if smaller < size]


def never(_: object) -> tuple[()]:
    return ()
