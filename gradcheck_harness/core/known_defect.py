"""What is known of one defect, and how to recognise it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .case import Change
from .failure import Failure


class KnownDefect(NamedTuple):
    """A documented defect. A failure is attributed to it only if all its controls pass."""

    name: str
    workaround: str
    fails_as: type[Failure] | tuple[type[Failure], ...]
    could_be: Callable[[Any, Any], object]
    """Tells whether a case's settings and its failure fit the defect."""
    controls: Sequence[Change | Callable[[Any], Change]]
    """With each of these changes, the case must pass."""
    fixed_in: str = ""
    """The release of TE that fixes it, on which the case must pass too."""
    seen_in: str = ""
    """A release with the defect, if the newest has none. A user's graph.py must fail like it."""

    @property
    def sentence(self) -> str:
        """What is added to the reason of a case with this defect."""
        fix = f"TE {self.fixed_in} fixes it" if self.fixed_in else "No tested release fixes it"
        return f"This is the known defect {self.name}. Workaround: {self.workaround}. {fix}."
