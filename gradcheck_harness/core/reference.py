"""The runs of a trial: the graphed one, and the reference that it is compared with."""

from dataclasses import dataclass

from .case import Case


@dataclass(frozen=True)
class Run:
    """The part that one training run plays in a trial."""

    name: str
    """It stands in messages, in a failure's cause and in the names of logs."""
    graphs: bool = False
    is_repeat: bool = False
    """Whether it repeats the reference, to show that the reference agrees with itself."""


GRAPHED = Run("graphed", graphs=True)


class Reference:
    """What a graphed run is compared with. This one is the same case with its graphs turned off."""

    name = "eager"

    @property
    def run(self) -> Run:
        """Its first run."""
        return Run(self.name)

    @property
    def repeat(self) -> Run:
        """The run that is made after a difference."""
        return Run(f"second {self.name}", is_repeat=True)

    def applies_to(self, case: Case) -> bool:
        """Return whether it can be the reference of this case."""
        return True

    def case_for(self, case: Case) -> Case:
        """Return the case that its runs train. Cases that get the same one may share those runs."""
        return case
