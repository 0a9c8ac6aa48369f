"""Checks that two runs are the same training, so that a difference can be blamed on graphs."""

from itertools import zip_longest

from ..core.failure import Failure, NoReplay, NoStep, OtherStart, OtherSteps, OtherTraining
from ..core.reference import Run
from ..core.wording import some_of
from ..record.digest import Digest
from ..record.recorder import PAIRED_ROLES, Role
from ..record.recording import Recording
from .compare import Difference


def _weights(run: Recording, step: int, role: Role) -> dict[tuple[str, int], Digest | None]:
    """Return the weights' digests: before the update for role `start`, after it for `value`."""
    return {
        (k.name, k.rank): d
        for k, d in run.digests(step).items()
        if k.kind == "weight" and k.role == role
    }


def other_start(reference: Recording, other: Recording) -> OtherStart | None:
    """Return the failure if the runs start from different weights."""
    ours, theirs = _weights(reference, 1, "start"), _weights(other, 1, "start")
    different = (place for place in ours if theirs.get(place, ours[place]) != ours[place])
    return next((OtherStart(tensor=name, rank=rank) for name, rank in different), None)


def other_beginning(reference: Recording, later: Recording, run: Run) -> Failure | None:
    """Return the failure if a later run takes no step, or resumes from the first run's weights."""
    if not later.steps:
        return NoStep(run=run.name, reference_steps=len(reference.steps))
    if not other_start(reference, later):
        return None
    start = _weights(later, 1, "start")
    steps = (s for s in reversed(reference.steps) if _weights(reference, s, "value") == start)
    return next((OtherStart(run=run.name, resumed_after=step) for step in steps), None)


def common_steps(reference: Recording, graphed: Recording) -> int:
    """Return how many steps both runs took on every rank."""
    counts = zip_longest(reference.step_counts, graphed.step_counts, fillvalue=0)
    return min((min(pair) for pair in counts if pair[0] != pair[1]), default=len(reference.steps))


def other_steps(reference: Recording, graphed: Recording) -> Failure | None:
    """Return the failure if some rank took more steps in one run than in the other."""
    counts = zip_longest(reference.step_counts, graphed.step_counts, fillvalue=0)
    for rank, (ours, theirs) in enumerate(counts):
        if ours != theirs:
            return OtherSteps(rank=rank, reference_steps=ours, graphed_steps=theirs)
    return None


def why_unproved(graphed: Recording) -> Failure | None:
    """Return the failure if the graphed run, or a part of it, ran without graphs."""
    if not any(remarks.replays.total() for remarks in graphed.remarks):
        lines = dict.fromkeys(line for rank in graphed.remarks for line in rank.asks_for_gpu)
        return NoReplay(gpu_queries=some_of(list(lines)))
    for rank, remarks in enumerate(graphed.remarks):
        for part, calls in remarks.unreplayed.items():
            return NoReplay(rank=rank, part=part, eager_calls=calls)
    return None


def other_training(reference: Recording, graphed: Recording, first: Difference) -> Failure | None:
    """Return the failure if the runs differ before any graph has been captured."""
    if start := other_start(reference, graphed):
        return start
    if any(0 < rank.first_capture <= _latest_step(first) for rank in graphed.remarks):
        return None
    row = first.row
    return OtherTraining(tensor_kind=row.kind, tensor=row.tensor, step=row.step, rank=row.rank)


def streams_differ(reference: Recording, graphed: Recording, first: Difference) -> bool:
    """Return whether the runs had drawn different random numbers by the first difference."""
    steps = _latest_step(first)
    return any(
        ours.random_states[:steps] != theirs.random_states[:steps]
        for ours, theirs in zip(reference.remarks, graphed.remarks, strict=False)
    )


def repeated_draw(reference: Recording, graphed: Recording) -> str:
    """Return the capture site of a graph whose replays repeat their random numbers, if any.

    That happens when only the graphed run resets the generator after a replay. Both runs must have
    been reseeded at each step.
    """
    for ours, theirs in zip(reference.remarks, graphed.remarks, strict=False):
        for step, site in theirs.rewound_draws.items():
            if ours.random_states[step - 1 : step] != theirs.random_states[step - 1 : step]:
                return site
    return ""


def _latest_step(difference: Difference) -> int:
    """Return the last step that can affect a tensor. State is read as the next step begins."""
    is_read_late = difference.key.role in PAIRED_ROLES - {"optimizer"}
    return difference.row.step + 1 if is_read_late else difference.row.step
