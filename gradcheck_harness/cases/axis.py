"""The declaration of an axis. Its flag, config key, column, id part and help follow from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from .values import Kind

Role = Literal["shape", "size", "feature", "graphing"]
"""`shape`: the pipeline. `size`: what scales or seeds the numbers. `feature`: what both runs do.
`graphing`: what only the graphed run sees, so that cases differing in it share one eager run."""


@dataclass(frozen=True)
class Axis:
    default: Any
    kind: Kind
    role: Role
    help: str
    applies: Callable[[Any], bool] | None
    """Whether the axis has any effect on a case. Where it has none it is put at its default."""


def axis(
    default: object,
    kind: Kind,
    role: Role,
    help: str,
    applies: Callable[[Any], bool] | None = None,
) -> Any:
    """Declare a field of `Case`."""
    return field(default=default, metadata={"axis": Axis(default, kind, role, help, applies)})
