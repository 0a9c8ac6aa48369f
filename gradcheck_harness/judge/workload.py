"""The seam between what trains and what judges."""

from abc import ABC, abstractmethod

from ..cases.case import Case
from ..devices.engine import Engine
from ..sources.files import GraphSource
from .recorder import Recorder
from .results import CaseResult


class Workload(ABC):
    """One per worker process. tests/workloads/test_conformance.py holds each to these rules."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def ranks(self, case: Case) -> int:
        """Return how many processes train the case. Several find each other by `RANK`,
        `WORLD_SIZE` and the `file://` address in `GRADCHECK_RENDEZVOUS`."""
        return 1

    @abstractmethod
    def train(self, case: Case, source: GraphSource, graphs: bool, recorder: Recorder) -> None:
        """Train rank `recorder.rank` for `case.steps` steps, or raise `Unsupported`.

        The same arguments give the same numbers, whatever ran before and whatever the recorder
        keeps or asks. Fewer steps give the first steps of more. Without graphs, neither the
        source nor a graphing axis has any effect.
        """

    def fingerprint(self, case: Case) -> str:
        """Load the user's code that the case names, and return its SHA-256."""
        return ""

    def warm_up(self) -> None:  # noqa: B027
        """Pay what a first case would wait for. Capture nothing: the process must stay fresh."""

    def reproducer(self, case: Case, source: GraphSource, result: CaseResult) -> str | None:
        """Return a script that runs the case without the harness, and can show that result."""
        return None
