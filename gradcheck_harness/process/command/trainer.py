"""The trainer for a user's program, whose runs are slow and may not be repeatable."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from ...core.failure import Failure, NoReference
from ...core.gaps import Gap
from ...core.limits import MAX_STEPS
from ...core.redaction import redacted
from ...core.reference import Run
from ...core.results import LOGGED, CaseResult
from ...core.wording import counted, some_of
from ...judge import alignment, compare, pairing
from ...judge.compare import Difference
from ...judge.listing import measured_part
from ...judge.trainer import Assignment, CaseT, PlannedRun, Trainer
from ...record.probes.events import Depth
from ...record.recorder import Request
from ...record.recording import Recording, compared_spans
from .runs import Retry, Running, Runs, recordings

_REPLAYING_STEPS = 3  # A stale copy of the weights shows only in the third.
_NOUNS = {
    "buffer": ("buffer", "attribute"),
    "other weight": ("parameter", "copy"),
    "other tensor": ("loose",),
}
_RESEEDED = (
    "Both runs were seeded anew at each step, because capturing a graph shifts the random stream. "
    "That shift changes the numbers, but is not a bug."
)


class CommandTrainer(Trainer[CaseT]):
    """A trainer that first checks that both runs are the same training.

    Subclasses start the runs, in `running`.
    """

    has_slow_runs = True
    runs: Runs
    """The runs of the current case. A subclass sets this in `begin`."""

    def record(self, case: CaseT, run: Run, request: Request) -> Recording:
        while True:
            with suppress(Retry):
                [recording] = recordings(
                    self.running(PlannedRun(case, run, request), self.assignment)
                )
                return recording

    @abstractmethod
    def running(self, planned: PlannedRun, assignment: Assignment) -> Running:
        """Start a run. It raises `Retry` if it has shown that it needs other settings."""

    def record_all(self, runs: list[PlannedRun]) -> Generator[Recording, None, None]:
        left, assignment = list(runs), self.assignment
        if self.can_overlap_runs():
            quiet = replace(assignment, progress=lambda *_: None)
            together = recordings(
                *(self.running(p, assignment if p.run.graphs else quiet) for p in runs)
            )
            with suppress(Retry), closing(together):
                for recording in together:
                    left.pop(0)
                    yield recording
        yield from super().record_all(left)

    def probe_depths(self, case: CaseT, first: Difference) -> Sequence[Depth]:
        return "operations", "modules"

    def finish(self, result: CaseResult) -> CaseResult:
        """Add what the runs wrote, and hide the secrets that only this worker has been told of."""
        with_files = replace(
            result, file_protection=self.runs.method or "", attempted_writes=dict(self.runs.writes)
        )
        return replace(redacted(with_files), case=result.case)

    def first_request(self, case: CaseT) -> Request:
        whole = range(1, MAX_STEPS + 1) if case.tolerance else range(0)
        return Request(whole, last_step=case.steps or MAX_STEPS, has_tolerance=bool(case.tolerance))

    def plan_repeat(
        self, request: Request, runs: tuple[Recording, Recording], listed: list[int], first: int
    ) -> tuple[Request, list[int]]:
        """End a repeat soon after the first wrong step, and keep only what fits in memory."""
        measured, listed, keys = measured_part(*runs, listed, first)
        request = replace(request, about=[first], last_step=measured[-1])
        return request if request.whole else replace(request, whole=measured, keys=keys), listed

    def why_incomparable(self, reference: Recording, graphed: Recording) -> Failure | None:
        return alignment.why_unproved(graphed)

    def why_other_training(
        self, reference: Recording, graphed: Recording, first: Difference
    ) -> Failure | None:
        return alignment.other_training(reference, graphed, first)

    def why_worthless(
        self, reference: Recording, graphed: Recording, first: Difference | None
    ) -> Failure | None:
        """Allow steps without gradients, as long as some step that replays a graph has them."""
        bad, replaying = compare.first_not_finite(reference), _replaying_steps(graphed)
        if first:
            return bad if bad and bad.step <= first.row.step else None
        steps = (step for step in replaying if step in reference.steps)
        proves = any(compare.has_gradient(reference, step) for step in steps)
        return bad or (None if proves else NoReference(step=replaying[0]))

    def is_brief(self) -> bool:
        return self.assignment.launch.brief

    def describe_pass(
        self, result: CaseResult, reference: Recording, graphed: Recording, reseeded: bool
    ) -> CaseResult:
        names = defaultdict[str, dict[str, None]](dict)
        for key in compared_spans(reference, graphed):
            names[key.role][key.stem] = None
        parameters = len({tensor.name for tensor in result.tensors if tensor.kind == "param_grad"})
        ranks = f" on {result.ranks} ranks" if result.ranks > 1 else ""
        sentences = [
            f"Compared the gradients and updates of {counted(parameters, 'parameter')}{ranks} over "
            f"{counted(len(reference.steps), 'step')}, with "
            f"{counted(sum((result.replays or {}).values()), 'graph replay')}.",
            _what_else_was_compared(names),
            result.reason or "All are equal, bit for bit.",
            _RESEEDED if reseeded else "",
        ]
        gaps = graphed.remarks[0].gaps
        gaps += pairing.gaps(reference, graphed, result.settings["tolerance"])
        if (count := len(_replaying_steps(graphed))) < _REPLAYING_STEPS:
            gaps.append(
                Gap(
                    "few replays",
                    f"Only {counted(count, 'step')} replayed a graph. Some mistakes need three to "
                    "show.",
                )
            )
        return replace(result, reason=" ".join(filter(None, sentences)))


def _replaying_steps(graphed: Recording) -> list[int]:
    return sorted({step for rank in graphed.remarks for step in rank.replaying_steps})


def _what_else_was_compared(names: Mapping[str, Collection[str]]) -> str:
    """Return a sentence on the state and the logged values, given their names by role."""
    parts = ["the optimizer's state"] if names.get("optimizer") else []
    for noun, roles in _NOUNS.items():
        if found := list(dict.fromkeys(name for role in roles for name in names.get(role, ()))):
            parts.append(f"{counted(len(found), noun)} ({some_of(found, 2)})")
    if lines := [name.removeprefix(LOGGED) for name in names.get("logged", ())]:
        parts.append(f"the tensors read at {some_of(lines)}")
    return f"Also compared: {'; '.join(parts)}." if parts else ""
