"""The trial of a program. Its runs are dear, and can differ without any graph's help."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from ..cases.case import Case
from ..cases.launch import Launch
from ..cases.limits import MAX_STEPS
from ..failure import Failure, Run
from ..sources.files import GraphSource
from . import alignment, blame, compare, job_wording
from .diagnosis import Evidence, diagnose
from .exceptions import Raised
from .listing import measured_part
from .recorder import Request
from .recording import Recording
from .results import CaseResult, TensorRow
from .script_wording import pass_sentence
from .trial import Progress, Trial, unstable, why_unproved, with_notes, writes_astray
from .wording import failed
from .workload import Program


class ProgramTrial(Trial):
    def __init__(
        self, workload: Program, case: Case, source: GraphSource, launch: Launch, progress: Progress
    ) -> None:
        super().__init__(case, progress)
        self._workload, self._source, self._launch = workload, source, launch
        # Digests cannot apply a tolerance.
        whole = range(1, MAX_STEPS + 1) if case.tolerance else range(0)
        self._request = Request(whole, last_step=case.steps or MAX_STEPS)

    def judge(self, passed: CaseResult) -> CaseResult:
        self._workload.begin(self._source)
        eager, graphed = self._comparable_runs()
        first = self._first_wrong(eager, graphed)
        if first and alignment.streams_differ(eager, graphed, first.step):
            self._request = replace(self._request, reseed=True)
            eager, graphed = self._comparable_runs()
            first = self._first_wrong(eager, graphed)
        listed = self.steps_to_list(eager, graphed)
        if first:
            return self._look_closer(passed, eager, graphed, listed, first)

        result = self.compared(passed, eager, graphed, listed, self.rows(eager, graphed, listed))
        replaying = sorted({s for rank in graphed.remarks for s in rank.replaying_steps})
        if failure := alignment.other_steps(eager, graphed) or _why_worthless(eager, replaying):
            return failed(result, failure)
        if writes_astray(graphed):
            return failed(result, Failure("freed memory"))
        reason = pass_sentence(result, len(eager.steps), len(replaying), self._request.reseed)
        return with_notes(replace(result, reason=reason), eager, graphed)

    def _comparable_runs(self) -> tuple[Recording, Recording]:
        both = self._workload.record_both(self.case, self._launch, self._request, self.progress)
        with closing(both):
            eager = next(both)
            _require(None if eager.steps else Failure("no step", run="eager"), eager)
            graphed = next(both)
        if not graphed.steps:
            _require(Failure("no step", run="graphed", amount=len(eager.steps)), graphed)
        _require(alignment.resumed(eager, graphed, "graphed") or why_unproved(graphed), graphed)
        if not (common := alignment.common_steps(eager, graphed)):
            _require(alignment.other_steps(eager, graphed), graphed)
        eager.end_at(common)
        graphed.end_at(common)
        return eager, graphed

    def _first_wrong(self, eager: Recording, other: Recording) -> TensorRow | None:
        steps = min(eager.steps, other.steps, key=len)
        return next(compare.wrong_rows(eager, other, self.case.tolerance, steps), None)

    def _look_closer(
        self,
        passed: CaseResult,
        eager: Recording,
        graphed: Recording,
        listed: list[int],
        first: TensorRow,
    ) -> CaseResult:
        passed = replace(passed, ranks=len(graphed.remarks))
        if (bad := compare.first_not_finite(eager)) and bad.step <= first.step:
            return failed(passed, bad)
        if self._launch.brief:
            wrong = Failure(
                "wrong numbers", first.kind, "wrong values", rank=first.rank, tensor=first.tensor
            )
            other = alignment.other_training(eager, graphed, first)
            return failed(replace(passed, differences=[first]), other or wrong)
        measured, listed, keys = measured_part(eager, graphed, listed, first.step)
        asking: dict[str, Any] = {"about": [first.step], "last_step": measured[-1]}
        asking |= {} if self.case.tolerance else {"whole": measured, "keys": keys}
        again = self._record("second eager", question="shares", **asking)
        failure = self._instability(eager, again, asking) or alignment.other_training(
            eager, graphed, first
        )
        if failure:
            return failed(passed, failure)

        try:
            watched = self._record("graphed", question="mistakes", **asking)
        except Raised:  # the failure stands, with less to say about it
            watched = self._record("graphed", **asking)
        if not self.case.tolerance:
            eager, graphed = eager.with_tensors_of(again), graphed.with_tensors_of(watched)
        rows = self.rows(eager, graphed, listed)
        result = self.compared(passed, eager, graphed, listed, rows)
        rank, right = blame.first_rank(
            again, watched, [row for _, row in rows if row.status != "ok"]
        )
        rows.sort(key=lambda pair: (pair[1].step, pair[1].rank != rank))
        evidence = Evidence(eager, graphed, again, lambda _: Recording(passed.ranks), None)
        failure, explained = diagnose(rows, evidence)
        explained = [
            blame.as_knock_on(row, rank) if row.rank in right and row.step == first.step else row
            for row in explained
        ]
        failure = blame.with_mistake(failure, watched, (explained[0].step, first.step))
        if not failure.mistake and alignment.streams_differ(eager, graphed, first.step):
            failure = replace(failure, subject="random numbers")
        if alignment.tracker_to_blame(eager, graphed, first):
            failure = replace(failure, subject=job_wording.TRACKER)
        return failed(replace(result, differences=explained), failure)

    def _instability(
        self, eager: Recording, again: Recording, asking: dict[str, Any]
    ) -> Failure | None:
        unseeded = "; ".join(dict.fromkeys(s for rank in again.remarks for s in rank.unseeded))
        if resumed := alignment.resumed(eager, again, "second eager"):
            return resumed
        if not again.steps:
            return Failure("no step", run="second eager", amount=len(eager.steps))
        if start := alignment.other_start(eager, again):
            return replace(start, kind="unstable", step=0, text=unseeded)
        if not (first := self._first_wrong(eager, again)):
            return None
        if not self.case.tolerance:  # the first run left no tensors to measure the drift by
            eager = self._record("second eager", **asking)
        drift = compare.wrong_rows(eager, again, self.case.tolerance, [first.step])
        measured = [row for row in drift if row.max_abs_error is not None]
        return replace(unstable(first, measured), text=unseeded)

    def _record(self, run: Run, **asking: Any) -> Recording:
        request = replace(self._request, **asking)
        return self._workload.record(self.case, self._launch, run, request, self.progress)


def _require(failure: Failure | None, run: Recording) -> None:
    if failure:
        raise Raised(failure, run.output, len(run.remarks))


def _why_worthless(eager: Recording, replaying: list[int]) -> Failure | None:
    """A script may take some steps without gradients, but not all that use its graphs."""
    if bad := compare.first_not_finite(eager):
        return bad
    proving = any(compare.has_gradient(eager, step) for step in replaying if step in eager.steps)
    return None if proving else Failure("no reference", step=replaying[0])
