"""The interface through which the judge trains a workload's cases."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from ..core.case import Case
from ..core.failure import Failure, WrongNumbers
from ..core.launch import Launch
from ..core.reference import Run
from ..core.results import CaseResult
from ..core.workload import failed
from ..devices.engine import Engine
from ..record.lines import Line
from ..record.probes.events import Depth
from ..record.recorder import Question, Request
from ..record.recording import Recording
from . import compare
from .compare import Difference
from .origin.locate import Located

Progress = Callable[[Run, int], None]
"""Called with 0 as each run starts, and then from time to time with the run's current step."""
Ask = Callable[..., Recording | None]
"""Repeats a run, given a `Run` and keywords that change its `Request`. Returns None if it fails."""
CaseT = TypeVar("CaseT", bound=Case)


@dataclass(frozen=True)
class Assignment:
    """What a trainer is given with a case."""

    source: Any
    """The case's `GraphSource`, or None if it has no `source`."""
    launch: Launch
    progress: Progress
    lines_run: set[Line] = field(default_factory=set)
    """Collects those of the launch's `watched_lines` that the case's runs execute."""


class PlannedRun(NamedTuple):
    """The arguments of `Trainer.record`."""

    case: Any
    run: Run
    request: Request


class Trainer(ABC, Generic[CaseT]):
    """The part of a workload that runs in a worker. A worker uses one for all its cases.

    A subclass must implement only `record`. The other methods' defaults suit runs that are cheap
    and repeatable. `process.command.trainer` overrides them for runs of a user's program.
    """

    questions: ClassVar[frozenset[Question]] = frozenset()
    """The questions that this trainer's runs can answer."""
    has_slow_runs: ClassVar[bool] = False
    """Whether the runs that confirm a failure should also carry the probes, to save two runs."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.assignment: Assignment

    @abstractmethod
    def record(self, case: CaseT, run: Run, request: Request) -> Recording:
        """Train once, and leave no process behind.

        Raise `Raised` if the run fails or hangs, and `Unsupported` if the case cannot run here.
        """

    def record_all(self, runs: list[PlannedRun]) -> Generator[Recording, None, None]:
        """Yield the recordings of several runs in their order. They may train side by side."""
        return (self.record(*run) for run in runs)

    def can_overlap_runs(self) -> bool:
        """Return whether `record_all` would train two runs side by side now."""
        return False

    def probe_depths(self, case: CaseT, first: Difference) -> Sequence[Depth]:
        """Return how finely to probe a failure. A depth is tried if those before it do not work."""
        return ()

    def begin(self, case: CaseT, assignment: Assignment) -> None:
        """Prepare for a case, and forget what the runs of an earlier one have shown."""
        self.assignment = assignment

    def finish(self, result: CaseResult) -> CaseResult:
        """Return the case's result, whatever its status, with anything that the trainer adds."""
        return result

    def first_request(self, case: CaseT) -> Request:
        """Return what the first two runs keep. A tolerance needs full tensors, not only digests."""
        return Request(range(1, case.steps + 1) if case.tolerance else range(0))

    def plan_repeat(
        self, request: Request, runs: tuple[Recording, Recording], listed: list[int], first: int
    ) -> tuple[Request, list[int]]:
        """Return the request of the runs that measure a difference, and the steps to report.

        `listed` are the steps that deserve rows, and `first` is the first wrong one.
        """
        return replace(request, whole=request.whole or listed, about=listed), listed

    def why_incomparable(self, reference: Recording, graphed: Recording) -> Failure | None:
        """Return why the two runs cannot be compared at all, or None."""
        return None

    def why_other_training(
        self, reference: Recording, graphed: Recording, first: Difference
    ) -> Failure | None:
        """Return why the first difference is not due to graphs, or None."""
        return None

    def why_worthless(
        self, reference: Recording, graphed: Recording, first: Difference | None
    ) -> Failure | None:
        """Return why a comparison with this reference proves nothing, or None."""
        return compare.why_worthless(reference)

    def rounding_unit(self, case: CaseT) -> float | None:
        """Return the relative size of one rounding, or None for that of each tensor's type."""
        return None

    def explain(
        self, failure: WrongNumbers, reference: Recording, graphed: Recording, first: Difference
    ) -> WrongNumbers:
        """Return the failure with whatever only this workload can tell of it."""
        return failure

    def with_cause(self, result: CaseResult, failure: WrongNumbers, found: Located) -> CaseResult:
        """Return the result of a failure with any mistake that the probes have proved."""
        return failed(result, failure)

    def reconsider(
        self, result: CaseResult, runs: tuple[Recording, Recording], ask: Ask
    ) -> Failure | None:
        """Return a better explanation for runs that differ, if further runs can find one."""
        return None

    def describe_pass(
        self, result: CaseResult, reference: Recording, graphed: Recording, reseeded: bool
    ) -> CaseResult:
        """Return a passing result with what was compared, and with the gaps in that."""
        return result

    def is_brief(self) -> bool:
        """Return whether it is enough to know that the runs differ, without any further run."""
        return False

    def fingerprint(self, case: CaseT) -> str:
        """Load the case's `loaded_code`, and return its SHA-256 if it is the user's code."""
        return ""

    def inspect(self, case: CaseT, launch: Launch) -> object:
        """Return what the workload's command must know of the `loaded_code` to plan a case."""
        return None

    def warm_up(self) -> None:
        """Do the first case's slow set-up early.

        It must capture nothing, so the process stays fresh.
        """

    def reproducer(self, case: CaseT, source: Any, result: CaseResult) -> str | None:
        """Return a script that shows the result without the harness, if one can be written."""
        return None
