"""Whether two runs of a program are the same training, so that graphs can be blamed at all."""

from itertools import zip_longest

from ..core.failure import Failure, Run
from ..core.results import TensorRow
from ..record.digest import Digest
from ..record.recorder import PAIRED_ROLES, Key, Role
from ..record.recording import Recording

Weights = dict[tuple[str, int], Digest | None]


def weights(run: Recording, step: int, role: Role) -> Weights:
    """Return the digests before the step's update with `start`, and after it with `value`."""
    digests = run.digests(step).items()
    return {(k.name, k.rank): d for k, d in digests if k.kind == "weight" and k.role == role}


def other_start(eager: Recording, other: Recording) -> Failure | None:
    ours, theirs = weights(eager, 1, "start"), weights(other, 1, "start")
    for name, rank in ours:
        if theirs.get((name, rank), ours[name, rank]) != ours[name, rank]:
            return Failure("other start", tensor=name, rank=rank)
    return None


def resumed(eager: Recording, later: Recording, run: Run) -> Failure | None:
    """Return the failure, if a later run starts from weights that the first one trained."""
    if not other_start(eager, later):
        return None
    start = weights(later, 1, "start")
    steps = (s for s in reversed(eager.steps) if weights(eager, s, "value") == start)
    return next((Failure("other start", run=run, step=step) for step in steps), None)


def common_steps(eager: Recording, graphed: Recording) -> int:
    counts = list(zip_longest(eager.step_counts, graphed.step_counts, fillvalue=0))
    uneven = [min(pair) for pair in counts if pair[0] != pair[1]]
    return min(uneven, default=len(eager.steps))


def other_steps(eager: Recording, graphed: Recording) -> Failure | None:
    counts = zip_longest(eager.step_counts, graphed.step_counts, fillvalue=0)
    for rank, (ours, theirs) in enumerate(counts):
        if ours != theirs:
            return Failure("other steps", rank=rank, step=theirs, amount=ours)
    return None


def latest_step(step: int, key: Key) -> int:
    """Return the last step that can affect a tensor. State is read as the next step begins."""
    return step + 1 if key.role in PAIRED_ROLES and key.role != "optimizer" else step


def other_training(
    eager: Recording, graphed: Recording, first: TensorRow, key: Key
) -> Failure | None:
    """Return the failure, if the runs part before any graph exists."""
    if start := other_start(eager, graphed):
        return start
    captured = any(
        0 < rank.first_capture <= latest_step(first.step, key) for rank in graphed.remarks
    )
    if captured or tracker_to_blame(eager, graphed, first):
        return None
    ours, theirs = (run.remarks[first.rank].optimizer_settings for run in (eager, graphed))
    changed = [
        f"{n} ({ours[n]} and {theirs[n]})" for n in ours if theirs.get(n, ours[n]) != ours[n]
    ]
    return Failure(
        "other training",
        first.kind,
        step=first.step,
        rank=first.rank,
        tensor=first.tensor,
        subject=", ".join(changed),
    )


def tracker_to_blame(eager: Recording, graphed: Recording, first: TensorRow) -> bool:
    """Return whether the runs part when all that sets them apart is the graphs' RNG tracker."""
    ours, theirs = eager.remarks[first.rank], graphed.remarks[first.rank]
    replayed = any(s <= first.step for rank in graphed.remarks for s in rank.replaying_steps)
    return theirs.graph_safe_tracker and not ours.graph_safe_tracker and not replayed


def streams_differ(eager: Recording, graphed: Recording, step: int) -> bool:
    """Return whether the runs had drawn other random numbers by the end of the step."""
    return any(
        ours.random_states[:step] != theirs.random_states[:step]
        for ours, theirs in zip(eager.remarks, graphed.remarks, strict=False)
    )


def repeated_draw(eager: Recording, graphed: Recording) -> str:
    """Return the site of a graph after whose replay only the graphed run sets the generator back.

    Both runs must have been seeded anew at each step.
    """
    for ours, theirs in zip(eager.remarks, graphed.remarks, strict=False):
        for step, site in theirs.rewound_draws.items():
            if ours.random_states[step - 1 : step] != theirs.random_states[step - 1 : step]:
                return site
    return ""
