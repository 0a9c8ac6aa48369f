"""What is known of one defect, and how to recognise it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .case import Change
from .failure import Failure


class KnownDefect(NamedTuple):
    """A defect that the docs describe. A failure is given its name only if the controls hold."""

    name: str
    workaround: str
    fails_as: type[Failure] | tuple[type[Failure], ...]
    could_be: Callable[[Any, Any], object]
    """Whether a case's settings and its failure fit the defect."""
    controls: Sequence[Change | Callable[[Any], Change]]
    """With each of these changes, the case must pass."""
    fixed_in: str = ""
    """The release of TE that fixes it, on which the case must pass too."""
    seen_in: str = ""
    """A release that has it, if the newest does not. A user's graph.py must fail as that does."""

    @property
    def sentence(self) -> str:
        """What is added to the reason of a case with this defect."""
        fix = f"TE {self.fixed_in} fixes it" if self.fixed_in else "No tested release fixes it"
        return f"This is the known defect {self.name}. Workaround: {self.workaround}. {fix}."
