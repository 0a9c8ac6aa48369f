"""Finding the line that makes the user's two commands different trainings."""

from dataclasses import replace
from functools import partial
from typing import Any

from ....core.failure import Failure, OtherTraining, WrongNumbers
from ....core.reference import GRAPHED, Reference, Run
from ....core.results import CaseResult
from ....judge.alignment import streams_differ
from ....judge.compare import wrong_tensors
from ....judge.pairing import used_by_one_run
from ....judge.trainer import Ask
from ....record.recording import Recording
from ..causes import FROZEN_PYTHON
from .draws import Surplus, surplus_draws
from .optimizers import differences, may_be_frozen

_EAGER = Reference()
_ROUNDING_ERROR = 2**-7
"""The relative size of one rounding in bf16, which is the coarsest type that is updated."""
_REPLAYS_ARE_RIGHT = (
    "The replays are right up to that step: the graphed run gives the same numbers with its graphs "
    "turned off. So look at the code outside the graphs that only one of the two runs executes."
)
_NOT_RULED_OUT = (
    "The graphed command could not be repeated with its graphs turned off. So the cause is either "
    "a value that the capture has frozen, or a difference between the two commands."
)
_OR_ALONE = "Or leave out --eager: the eager run is then made from the graphed command."
_MAY_BE_FROZEN = (
    "At that step {setting}, after a change that only the eager run makes, at {place}. If the "
    "graphed run captures that code, its replays skip the change: move it out of the capture. "
    "Otherwise give both commands the same schedule."
)
Mismatch = WrongNumbers | OtherTraining
"""The failures of two runs that differ."""


class CommandComparison:
    """Looks for the difference between two commands that explains a failure."""

    def __init__(self, result: CaseResult, runs: tuple[Recording, Recording], ask: Ask) -> None:
        self._result, self._runs, self._ask = result, runs, ask
        self._tolerance: float = result.settings["tolerance"]
        self._can_turn_graphs_off = True
        self.advice = ""
        """What the search has learned that is of use besides the failure."""

    def better_failure(self) -> Failure | None:
        """Return a failure that names the line in which the commands differ, if it is to blame."""
        failure = self._search()
        if isinstance(failure, OtherTraining):
            self.advice = _OR_ALONE if self._can_turn_graphs_off else ""
        elif self.advice == _REPLAYS_ARE_RIGHT:  # So nothing is frozen in them.
            found = failure or self._result.failure
            return replace(found, mistake=None) if isinstance(found, WrongNumbers) else None
        return failure

    def _search(self) -> Failure | None:
        """Look for other draws, other settings and other counters, with as few runs as possible.

        A scheduler or a counter that is captured in a graph looks like one that only the eager
        command advances. So those two count only if the replays are shown to be right. If the
        graphs cannot be turned off to show that, the change must be traced to a line outside them.
        """
        found = self._result.failure
        is_settled = getattr(found, "mistake", None) not in (None, *FROZEN_PYTHON)
        if not isinstance(found, Mismatch) or is_settled:
            return None
        digests = self._runs[1].digests(found.step)
        of_updates = {key.name for key in digests if key.role == "optimizer"}
        is_update = found.tensor_kind == "weight" or found.tensor in of_updates
        # Other data does not give a gradient that is exactly scaled, stale or lost.
        may_be_data = not is_update and getattr(found, "symptom", None) in (None, "wrong values")
        surplus = self._surplus_draws(found) if may_be_data else []
        if is_update:
            other: Failure | None = self._with_other_optimizer(found, *self._runs)
        else:
            other = self._with_draw(found, [s for s in surplus if not s.draw.is_counter])
        if isinstance(other, OtherTraining):
            return other
        # A learning rate that the script logs differs one step before the update that uses it.
        step = found.step if is_update or found.tensor_kind == "param_grad" else found.step + 1
        settings = partial(self._ask, question="settings", about=[step], last_step=step)
        if own := settings(GRAPHED, graphs_off=True):
            if not self._is_like_graphed_run(own, found):
                return other
            self.advice = _REPLAYS_ARE_RIGHT
        else:
            self.advice, self._can_turn_graphs_off = _NOT_RULED_OUT, False
        if found.tensor_kind != "param_grad":
            eager, graphed = settings(_EAGER.repeat), own or settings(GRAPHED)
            if eager and graphed:
                other = self._with_other_optimizer(found, eager, graphed) or other
        if not isinstance(other, OtherTraining) and any(s.draw.is_counter for s in surplus):
            other = self._with_draw(found, sorted(surplus, key=_is_of_a_generator)) or other
        return other

    def _is_like_graphed_run(self, own: Recording, failure: Mismatch) -> bool:
        """Return whether a run gave the graphed run's numbers, up to and in the failure's step."""
        graphed = self._runs[1]
        if failure.step not in own.steps:
            return False
        own.ignored = {*self._runs[0].ignored, *used_by_one_run(own, graphed)}
        has_tensor = any(key.name == failure.tensor for key in own.digests(failure.step))
        first = next(wrong_tensors(own, graphed, self._tolerance), None)
        return has_tensor and (first is None or first.row.step > failure.step)

    def _with_other_optimizer(
        self, failure: Mismatch, eager: Recording, graphed: Recording
    ) -> OtherTraining | None:
        """Return the failure with the settings in which an optimizer differs, or None."""
        errors = [row.rel_error for row in self._result.wrong[:1]]
        may_be_rounding = all(error is not None and error < _ROUNDING_ERROR for error in errors)
        of_eager_run = eager.remarks[failure.rank].optimizers
        for name, theirs in graphed.remarks[failure.rank].optimizers.items():
            ours = of_eager_run.get(name, theirs)
            found = [d for d in differences(ours, theirs) if may_be_rounding or not d.only_rounds]
            for frozen in [each for each in found if may_be_frozen(each.name, ours, theirs)]:
                found.remove(frozen)
                if frozen.name in ours.changed_at:
                    place, _ = ours.changed_at[frozen.name]
                    self.advice = _MAY_BE_FROZEN.format(setting=frozen.text, place=place)
            if found:
                changes = theirs.changed_at | ours.changed_at
                changed = [changes[each.name] for each in found if each.name in changes]
                place, line = changed[0] if changed else (theirs.place, theirs.line)
                return _other_training(
                    failure,
                    optimizer_settings="; ".join(each.text for each in found),
                    is_changed_later=bool(changed),
                    scheduler=(theirs.scheduler or ours.scheduler) if changed else "",
                    place=place,
                    source_line=line,
                )
        return None

    def _trace(self, failure: Mismatch, run: Run, **changes: Any) -> Recording | None:
        return self._ask(run, question="draws", last_step=_last_drawing_step(failure), **changes)

    def _surplus_draws(self, failure: Mismatch) -> list[Surplus]:
        eager = self._trace(failure, _EAGER.repeat)
        if not eager or not (graphed := self._trace(failure, GRAPHED)):
            return []
        return surplus_draws(eager, graphed, failure.rank, _last_drawing_step(failure))

    def _with_draw(self, failure: Mismatch, surplus: list[Surplus]) -> Failure | None:
        """Return the failure with a draw that only one run makes, or None if no such draw matters.

        Another batch from a loader always matters. Other random numbers may go unused, as a
        loader's seed for its workers does. So the run is repeated with its surplus draws undone. If
        the runs then draw the same numbers and still differ, the failure loses its hint of draws.
        """
        if not surplus:
            return None
        culprit = next((each for each in surplus if not each.draw.can_be_undone), surplus[0])
        run = GRAPHED if culprit.is_graphed else _EAGER.repeat
        if culprit.draw.can_be_undone:
            own = (each.draw for each in surplus if each.is_graphed == culprit.is_graphed)
            undone = {(draw.source, draw.number) for draw in own}
            if not (rerun := self._trace(failure, run, undone_draws=undone)):
                return None
            eager, graphed = self._runs
            rerun.ignored = eager.ignored
            pair = (eager, rerun) if culprit.is_graphed else (rerun, graphed)
            first = next(wrong_tensors(*pair, self._tolerance), None)
            if first and first.row.step <= failure.step:
                if isinstance(failure, WrongNumbers) and not streams_differ(*pair, first):
                    return replace(failure, other_draws=False)
                return None
            if failure.step not in rerun.steps:
                return None
        return _other_training(
            failure,
            run=GRAPHED.name if culprit.is_graphed else _EAGER.name,
            drawn_from=culprit.draw.source,
            is_counter=culprit.draw.is_counter,
            place=culprit.place,
            source_line=culprit.line,
        )


def _is_of_a_generator(surplus: Surplus) -> bool:
    return not surplus.draw.is_counter


def _last_drawing_step(failure: Mismatch) -> int:
    """Return the last step whose data can matter. State is read as the next step begins."""
    return failure.step + 1 if failure.tensor_kind == "state" else failure.step


def _other_training(failure: Mismatch, **cause: Any) -> OtherTraining:
    """Return the failure's first wrong tensor as one of another training, with this cause."""
    return OtherTraining(
        tensor_kind=failure.tensor_kind,
        tensor=failure.tensor,
        step=failure.step,
        rank=failure.rank,
        **cause,
    )
