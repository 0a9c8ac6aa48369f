"""The seam between what trains and what judges."""

from abc import ABC, abstractmethod
from collections.abc import Generator

from ..core.case import Case
from ..core.failure import Run
from ..core.launch import Launch
from ..core.results import CaseResult
from ..devices.engine import Engine
from ..record.recorder import Recorder, Request
from ..record.recording import Recording
from ..sources.files import GraphSource
from .trial import Progress


class Workload:
    """One per worker process. It is a `Loop` or a `Program`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def ranks(self, case: Case) -> int:
        """Return how many processes the worker forks for the case. Several find each other by
        `RANK`, `WORLD_SIZE` and the `file://` address in `GRADCHECK_RENDEZVOUS`."""
        return 1

    def fingerprint(self, case: Case) -> str:
        """Find the case's `loaded_code`, and return its SHA-256 if it is the user's."""
        return ""

    def warm_up(self) -> None:
        """Pay what a first case would wait for. Capture nothing: the process must stay fresh."""

    def reproducer(self, case: Case, source: GraphSource, result: CaseResult) -> str | None:
        """Return a script that runs the case without the harness, and can show that result."""
        return None


class Loop(Workload, ABC):
    """Trains in the worker. tests/workloads/test_conformance.py holds each to these rules."""

    @abstractmethod
    def train(self, case: Case, source: GraphSource, graphs: bool, recorder: Recorder) -> None:
        """Train rank `recorder.rank` for `case.steps` steps, or raise `Unsupported`.

        The same arguments give the same numbers, whatever ran before and whatever the recorder
        keeps or asks. Fewer steps give the first steps of more. Without graphs, neither the
        source nor a graphing axis has any effect.
        """


class Program(Workload, ABC):
    """Trains in processes of its own, and by rules of its own: the judge assumes none of them."""

    @abstractmethod
    def begin(self, case: Case, launch: Launch, source: GraphSource | None) -> None:
        """Forget what the runs of an earlier case have shown."""

    @abstractmethod
    def with_files(self, result: CaseResult) -> CaseResult:
        """Return the result with how files were protected, and what the runs tried to write."""

    @abstractmethod
    def record(
        self, case: Case, launch: Launch, run: Run, request: Request, progress: Progress
    ) -> Recording:
        """Run it once and leave no process behind. Raise `Raised` if it fails or hangs."""

    def record_both(
        self, case: Case, launch: Launch, request: Request, progress: Progress
    ) -> Generator[Recording, None, None]:
        """Yield the eager run and then the graphed one. Closing it leaves no process behind."""
        yield self.record(case, launch, "eager", request, progress)
        yield self.record(case, launch, "graphed", request, progress)
