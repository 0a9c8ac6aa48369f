"""The trial of a program. Its runs are dear, and can differ without any graph's help."""

from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from ..core.case import Case
from ..core.failure import Failure, Run
from ..core.gaps import Gap
from ..core.launch import Launch
from ..core.limits import MAX_STEPS
from ..core.results import CaseResult, TensorRow
from ..record.exceptions import Raised
from ..record.recorder import PAIRED_ROLES, Key, Request
from ..record.recording import Recording, compared_spans
from ..sources.files import GraphSource
from ..workloads.megatron import wording as job_wording
from ..workloads.script import wording as script_wording
from . import alignment, blame, compare, pairing
from .diagnosis import Evidence, diagnose
from .listing import measured_part
from .trainer import Program
from .trial import Progress, Trial, unstable, why_unproved, with_notes
from .wording import failed

_REPLAYING_STEPS = 3  # A stale copy of the weights shows only in the third.
_MOST_SITES = 4  # Testing whether anything depends on the graphs of a site takes a run.


class _Wrong(NamedTuple):
    key: Key
    row: TensorRow


class ProgramTrial(Trial):
    def __init__(
        self, workload: Program, case: Case, source: GraphSource, launch: Launch, progress: Progress
    ) -> None:
        super().__init__(case, progress)
        self._workload, self._source, self._launch = workload, source, launch
        # Digests cannot apply a tolerance.
        whole = range(1, MAX_STEPS + 1) if case.tolerance else range(0)
        last_step = case.steps or MAX_STEPS
        self._request = Request(whole, last_step=last_step, has_tolerance=bool(case.tolerance))
        self._unrepeatable: set[str] = set()
        self._repeated_draw = ""
        """The site of a graph whose replays repeat their random numbers."""

    def judge(self, passed: CaseResult) -> CaseResult:
        self._workload.begin(self.case, self._launch, self._source)
        eager, graphed = self._comparable_runs()
        may_reseed = True
        while first := self._first_wrong(eager, graphed):
            latest = alignment.latest_step(first.row.step, first.key)
            if may_reseed and alignment.streams_differ(eager, graphed, latest):
                may_reseed = False
                eager, graphed = self._reseeded_runs() or (eager, graphed)
            elif result := self._look_closer(passed, eager, graphed, first):
                return result
        return self._verdict_on_equal_runs(passed, eager, graphed)

    def _reseeded_runs(self) -> tuple[Recording, Recording] | None:
        """Return both runs with a new seed at each step, unless that would hide a fault."""
        self._request = replace(self._request, reseed=True)
        runs = self._comparable_runs()
        self._repeated_draw = alignment.repeated_draw(*runs)
        if self._repeated_draw and not self._first_wrong(*runs):
            self._request = replace(self._request, reseed=False)
            return None
        self._repeated_draw = ""
        return runs

    def _verdict_on_equal_runs(
        self, passed: CaseResult, eager: Recording, graphed: Recording
    ) -> CaseResult:
        listed = self.steps_to_list(eager, graphed)
        result = self.compared(passed, eager, graphed, listed, self.rows(eager, graphed, listed))
        replaying = sorted({s for rank in graphed.remarks for s in rank.replaying_steps})
        if failure := alignment.other_steps(eager, graphed) or _why_worthless(eager, replaying):
            return failed(result, failure)
        for rank, remarks in enumerate(graphed.remarks):
            if write := remarks.stray_write:
                failure = blame.with_freed_tensor(Failure("freed memory", rank=rank), write)
                return failed(result, failure)
        gaps = self._unrelated_graphs(eager, graphed)
        gaps += pairing.gaps(eager, graphed, self._unrepeatable, self.case.tolerance)
        if len(replaying) < _REPLAYING_STEPS:
            gaps.append(Gap("few replays", script_wording.few_replays(len(replaying))))
        others = defaultdict[str, dict[str, None]](dict)
        for key in compared_spans(eager, graphed):
            others[key.role][key.stem] = None
        reseeded = self._request.reseed
        reason = script_wording.pass_sentence(result, len(eager.steps), others, reseeded)
        return with_notes(replace(result, reason=reason), eager, graphed).with_gaps(gaps)

    def _unrelated_graphs(self, eager: Recording, graphed: Recording) -> list[Gap]:
        """Return a gap for each site whose graphs affect nothing. Raise if that holds for all."""
        sites = list(dict.fromkeys(s for rank in graphed.remarks for s in rank.unproved_graphs))
        tested, untested = sites[:_MOST_SITES], sites[_MOST_SITES:]
        unrelated = [site for site in tested if not self._depends_on(site, eager)]
        any_trains = any(rank.any_graph_trains for rank in graphed.remarks)
        if tested and unrelated == tested and not any_trains:
            _require(Failure("no replay", subject=unrelated[0]), graphed)
        texts = list(map(script_wording.unrelated_graphs, unrelated))
        texts += [script_wording.untested_graphs(untested)] if untested else []
        return [Gap("unrelated graph", text) for text in texts]

    def _depends_on(self, site: str, eager: Recording) -> bool:
        """Return whether the comparison notices it when the replays of these graphs do nothing."""
        try:
            without = self._record("graphed", skipped_graphs=site)
        except Raised:
            return True
        by_step = (compare.differences(eager, without, s, self.case.tolerance) for s in eager.steps)
        rows = (pair for found in by_step for pair in found.items())
        return any(row.status != "ok" and key.role != "loose" for key, row in rows)

    def _comparable_runs(self) -> tuple[Recording, Recording]:
        both = self._workload.record_both(self.case, self._launch, self._request, self.progress)
        with closing(both):
            eager = next(both)
            _require(None if eager.steps else Failure("no step", run="eager"), eager)
            graphed = next(both)
        if not graphed.steps:
            _require(Failure("no step", run="graphed", amount=len(eager.steps)), graphed)
        _require(alignment.resumed(eager, graphed, "graphed") or _why_no_replay(graphed), graphed)
        if not (common := alignment.common_steps(eager, graphed)):
            _require(alignment.other_steps(eager, graphed), graphed)
        eager.end_at(common)
        graphed.end_at(common)
        eager.ignored = pairing.used_by_one_run(eager, graphed) | self._unrepeatable
        return eager, graphed

    def _first_wrong(self, eager: Recording, other: Recording) -> _Wrong | None:
        steps = min(eager.steps, other.steps, key=len)
        by_step = (compare.differences(eager, other, step, self.case.tolerance) for step in steps)
        pairs = (pair for found in by_step for pair in found.items())
        return next((_Wrong(key, row) for key, row in pairs if row.status != "ok"), None)

    def _look_closer(
        self, passed: CaseResult, eager: Recording, graphed: Recording, wrong: _Wrong
    ) -> CaseResult | None:
        """Return the verdict, or None if the first wrong value is one that no two runs share."""
        key, first = wrong
        passed = replace(passed, ranks=len(graphed.remarks))
        if (bad := compare.first_not_finite(eager)) and bad.step <= first.step:
            return failed(passed, bad)
        other_training = alignment.other_training(eager, graphed, first, key)
        if self._launch.brief:
            failure = Failure(
                "wrong numbers", first.kind, "wrong values", rank=first.rank, tensor=first.tensor
            )
            return failed(replace(passed, differences=[first]), other_training or failure)
        listed = self.steps_to_list(eager, graphed)
        measured, listed, keys = measured_part(eager, graphed, listed, first.step)
        asking: dict[str, Any] = {"about": [first.step], "last_step": measured[-1]}
        asking |= {} if self.case.tolerance else {"whole": measured, "keys": keys}
        again = self._record("second eager", question="shares", **asking)
        self._unrepeatable |= pairing.unrepeatable(eager, again, self.case.tolerance)
        eager.ignored = {*eager.ignored, *self._unrepeatable}
        if instability := self._instability(eager, again, asking):
            return failed(passed, instability)
        if key.stem in self._unrepeatable and key.role in PAIRED_ROLES:
            return None
        if other_training:
            return failed(passed, other_training)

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
        everything = compare.wrong_rows(eager, graphed, self.case.tolerance)
        only_state = all(row.kind in ("state", "output") for row in everything)
        failure = replace(failure, only_state=only_state)
        if self._repeated_draw:
            failure = replace(failure, mistake="repeated draw", place=self._repeated_draw, text="")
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
        if not (wrong := self._first_wrong(eager, again)):
            return None
        first, ignored = wrong.row, eager.ignored
        if not self.case.tolerance:  # the first run left no tensors to measure the drift by
            eager = self._record("second eager", **asking)
            eager.ignored = ignored
        drift = compare.wrong_rows(eager, again, self.case.tolerance, [first.step])
        measured = [row for row in drift if row.max_abs_error is not None]
        return replace(unstable(first, measured), text=unseeded)

    def _record(self, run: Run, **asking: Any) -> Recording:
        request = replace(self._request, **asking)
        return self._workload.record(self.case, self._launch, run, request, self.progress)


def _require(failure: Failure | None, run: Recording) -> None:
    if failure:
        raise Raised(failure, run.output, len(run.remarks))


def _why_no_replay(graphed: Recording) -> Failure | None:
    lines = dict.fromkeys(line for rank in graphed.remarks for line in rank.asks_for_gpu)
    failure = why_unproved(graphed)
    return failure and replace(failure, text=script_wording.some_of(list(lines)))


def _why_worthless(eager: Recording, replaying: list[int]) -> Failure | None:
    """A script may take some steps without gradients, but not all that use its graphs."""
    if bad := compare.first_not_finite(eager):
        return bad
    proving = any(compare.has_gradient(eager, step) for step in replaying if step in eager.steps)
    return None if proving else Failure("no reference", step=replaying[0])
