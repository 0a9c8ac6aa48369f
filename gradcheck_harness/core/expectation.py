"""Planned cases, and the failures that a config expects of them."""

from dataclasses import dataclass

from .case import Case


@dataclass(frozen=True, slots=True)
class Expectation:
    """A failure that the config expects. With `raises`, it is an error that holds that text."""

    reason: str
    raises: str = ""
    causes: tuple[str, ...] = ()
    """If any are given, the failure must have one of these causes."""
    capabilities: tuple[int, ...] = ()
    """If any are given, a GPU of another major compute capability is expected to pass."""


@dataclass(frozen=True, slots=True)
class Planned:
    """A case with its position in the run and its expected failure, if any."""

    case: Case
    position: int = 0
    expected: Expectation | None = None
    ignored: tuple[str, ...] = ()
    """The axes that were given a value for its grid, and have no effect on any case there."""
