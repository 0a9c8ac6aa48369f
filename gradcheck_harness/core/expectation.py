"""A case as a run plans it: its place, and the failure that its config expects."""

from dataclasses import dataclass

from .case import Case


@dataclass(frozen=True, slots=True)
class Expectation:
    """A failure that the config announces. With `raises`, it is an error holding that text."""

    reason: str
    raises: str = ""
    causes: tuple[str, ...] = ()
    """If any are given, the failure has one of them."""
    capabilities: tuple[int, ...] = ()
    """If any are given, a GPU of another major compute capability is expected to pass."""


@dataclass(frozen=True, slots=True)
class Planned:
    """A case at its place in a run."""

    case: Case
    position: int = 0
    expected: Expectation | None = None
    ignored: tuple[str, ...] = ()
    """The axes that were given a value for its grid, and have no effect on any case there."""
