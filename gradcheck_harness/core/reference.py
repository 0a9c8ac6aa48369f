"""The runs of a trial: the graphed one, and the reference that it is compared with."""

from dataclasses import dataclass

from .case import Case


@dataclass(frozen=True)
class Run:
    """The part that one training run plays in a trial."""

    name: str
    """The run's name in messages, in a failure's cause and in the names of log files."""
    graphs: bool = False
    is_repeat: bool = False
    """Whether the run repeats the reference, to show that the reference is repeatable."""


GRAPHED = Run("graphed", graphs=True)


class Reference:
    """What a graphed run is compared with. By default, that is the same case without graphs."""

    name = "eager"
    subject = GRAPHED
    """The run that is compared with the reference."""
    of_settings: "Reference | None" = None
    """If the reference also lacks settings that promise equal numbers: the comparison that tests
    those settings alone, without graphs."""
    of_kept_settings: "Reference | None" = None
    """If the reference has to keep such settings: the comparison that tests them, without graphs.
    A case passes only if that comparison holds too."""

    @property
    def run(self) -> Run:
        """The first run of the reference."""
        return Run(self.name)

    @property
    def repeat(self) -> Run:
        """The second run of the reference, which is made only after a difference is found."""
        return Run(f"second {self.name}", is_repeat=True)

    def applies_to(self, case: Case) -> bool:
        """Return whether this reference can be used for the case."""
        return True

    def case_for(self, case: Case) -> Case:
        """Return the case that the reference trains.

        Cases that map to one case may share its runs.
        """
        return case

    def without_each_setting(self, case: Case) -> dict[str, Case]:
        """Map each setting that the reference lacks, besides graphs, to the case without it."""
        return {}
