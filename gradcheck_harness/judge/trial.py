"""From two runs of a case to its verdict. Subclasses know how to get the runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from ..core.case import Case
from ..core.failure import Failure, Run
from ..core.results import CaseResult, TensorRow
from ..record.recorder import Key
from ..record.recording import Recording, compared_tensors
from . import compare
from .listing import listed_steps
from .wording import on_rank

Progress = Callable[[Run, int], None]
Rows = list[tuple[Key, TensorRow]]


class Trial(ABC):
    def __init__(self, case: Case, progress: Progress) -> None:
        self.case, self.progress = case, progress
        self.poisoned = False
        """Whether it left this process unfit for another case."""

    @abstractmethod
    def judge(self, passed: CaseResult) -> CaseResult:
        """Return the result, or raise `Raised` or `Unsupported`."""

    def steps_to_list(self, eager: Recording, graphed: Recording) -> list[int]:
        steps, tolerance = max(eager.steps, graphed.steps, key=len), self.case.tolerance
        by_step = (compare.differences(eager, graphed, step, tolerance) for step in steps)
        return listed_steps(steps, chain.from_iterable(rows.values() for rows in by_step))

    def rows(self, eager: Recording, graphed: Recording, steps: Sequence[int]) -> Rows:
        by_step = (compare.differences(eager, graphed, step, self.case.tolerance) for step in steps)
        return [pair for found in by_step for pair in found.items()]

    def compared(
        self,
        result: CaseResult,
        eager: Recording,
        graphed: Recording,
        listed: list[int],
        rows: Rows,
    ) -> CaseResult:
        """Return the result with all that the two runs show, and no verdict yet."""
        idle = {key[:3] for key in compare.suspects(eager, graphed, 1)} - {k[:3] for k, _ in rows}
        tensors = compared_tensors(eager, graphed, {key for key, _ in rows})
        ranks = len(graphed.remarks)
        differences = [row for _, row in rows]
        inexact = differences and all(row.status == "ok" for row in differences)
        return replace(
            result,
            reason=f"Equal within the tolerance of {self.case.tolerance}, not exactly."
            * bool(inexact),
            ranks=ranks,
            tensors=[t for t in tensors if (t.name, t.kind, t.rank) not in idle],
            differences=differences,
            listed_steps=listed if len(listed) < max(len(eager.steps), len(graphed.steps)) else [],
            replays={
                on_rank(part, rank, ranks): count
                for rank, remarks in enumerate(graphed.remarks)
                for part, count in remarks.replays.items()
            },
        )


def with_notes(result: CaseResult, *runs: Recording) -> CaseResult:
    """Return a pass with the notes and the gaps that the ranks of these runs reported."""
    ranks = [rank for run in runs for rank in run.remarks]
    notes = [note for rank in ranks for note in rank.notes]
    noted = replace(result, reason=" ".join(dict.fromkeys([result.reason, *notes])).strip())
    return noted.with_gaps(gap for rank in ranks for gap in rank.gaps)


def why_unproved(graphed: Recording) -> Failure | None:
    """Two eager runs that agree are no verdict."""
    if not any(remarks.replays.total() for remarks in graphed.remarks):
        return Failure("no replay")
    for rank, remarks in enumerate(graphed.remarks):
        for part, calls in remarks.unreplayed.items():
            return Failure("no replay", rank=rank, tensor=part, amount=calls)
    return None


def writes_astray(graphed: Recording) -> bool:
    return any(remarks.stray_write for remarks in graphed.remarks)


def unstable(first: TensorRow, drift: Sequence[TensorRow]) -> Failure:
    """`first` is where two eager runs part, and `drift` all that was measured between two."""
    sizes = [row.rel_error for row in drift if row.rel_error is not None]
    largest = max(sizes) if sizes and len(sizes) == len(drift) else None
    return Failure(
        "unstable", step=first.step, rank=first.rank, tensor=first.tensor, amount=largest
    )
