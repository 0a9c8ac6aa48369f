"""What is known of one defect."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..search.neighbours import Change
from ..sources.releases import NEWEST_TESTED
from .case import Case
from .failure import Failure


class Finding(NamedTuple):
    name: str
    workaround: str
    could_be: Callable[[Case, Failure], object]
    """Whether the settings and the symptom fit. That alone names nothing."""
    controls: Sequence[Change | Callable[[Case], Change]]
    """With each of these changes, the case must pass."""
    fixed_in: str = ""
    """The release of TE, on which the case must pass too."""
    seen_in: str = NEWEST_TESTED
    """A release that has it. A file of the user's must fail as that does."""

    @property
    def sentence(self) -> str:
        fix = f"TE {self.fixed_in} fixes it" if self.fixed_in else "No tested release fixes it"
        return f"This is the known defect {self.name}. Workaround: {self.workaround}. {fix}."
