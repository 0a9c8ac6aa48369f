"""Choosing the steps of a long case that get rows in its report. All steps are still compared."""

import math
from collections.abc import Iterable
from itertools import islice

from ..core.failure import TensorKind
from ..core.limits import MAX_LISTED_STEPS, MAX_PLOTTED_LOSSES, MEASURED_BYTES
from ..core.results import TensorRow, severity
from ..record.recording import Recording
from .compare import suspects

_STEPS_AFTER = 8  # how far past the first wrong step a long program is rerun


def listed_steps(steps: range, rows: Iterable[TensorRow]) -> list[int]:
    """Return the steps to list. `rows` is read once, and its rows need no error sizes.

    The list holds the first and the last step, and the two with the largest errors. It also holds
    the first step to differ, to be wrong, to have a wrong gradient and to turn non-finite, each
    with the step before. Steps at doubling distances from the first wrong one show how the error
    grows.
    """
    if len(steps) <= MAX_LISTED_STEPS:
        return list(steps)
    firsts: dict[str, int] = {}
    largest: dict[str, tuple[float, int]] = {}
    for row in rows:
        marks = {
            "differs": True,
            "wrong": row.status != "ok",
            "gradient": row.status != "ok" and row.kind == "param_grad",
            "non-finite": row.status == "nan",
        }
        firsts |= {mark: row.step for mark, holds in marks.items() if holds and mark not in firsts}
        for mark, size in ("relative", severity(row)), ("absolute", row.max_abs_error or 0.0):
            if mark not in largest or size > largest[mark][0]:
                largest[mark] = size, row.step
    chosen = {steps[0], steps[-1], *(step for _, step in largest.values())}
    chosen |= {step - back for step in firsts.values() for back in (0, 1)}
    if start := firsts.get("wrong", firsts.get("differs")):
        chosen |= {start + 2**power for power in range(len(steps).bit_length())}
    return sorted(step for step in chosen if step in steps)


def losses_of(
    reference: Recording, graphed: Recording
) -> list[tuple[int, float | None, float | None]]:
    """Return the latest steps with both runs' losses, from the last rank that has any."""
    for ours, theirs in zip(reversed(reference.remarks), reversed(graphed.remarks), strict=False):
        if steps := [s for s in reference.steps if s in ours.losses and s in theirs.losses]:
            return [
                (step, _if_finite(ours.losses[step]), _if_finite(theirs.losses[step]))
                for step in steps[-MAX_PLOTTED_LOSSES:]
            ]
    return []


def _if_finite(loss: float) -> float | None:
    return loss if math.isfinite(loss) else None


def measured_part(
    reference: Recording, graphed: Recording, listed: list[int], first: int
) -> tuple[list[int], list[int], set[tuple[str, TensorKind, int]] | None]:
    """Choose what the rerun of a program measures, so that it ends soon and fits in memory.

    Return the steps to measure, the steps to list, and the tensors to keep (None if all fit).
    """
    sizes = {
        key[:3]: digest.form[0].itemsize * digest.form[1].numel() if digest else 0
        for key, digest in reference.digests(first).items()
    }
    steps = [step for step in listed if step <= max(MAX_LISTED_STEPS, first + _STEPS_AFTER)]
    keys = None
    if sum(sizes.values()) * len(steps) > MEASURED_BYTES:
        steps = [step for step in (first - 1, first) if step]
        room, keys = MEASURED_BYTES // len(steps), set()
        for key in dict.fromkeys(
            [*(key[:3] for key in suspects(reference, graphed, first)), *sizes]
        ):
            if sizes.get(key, 0) <= room:
                room -= sizes.get(key, 0)
                keys.add(key)
    # A step that is equal, or that turns non-finite, has rows that need no sizes.
    later = [step for step in listed if step > steps[-1]]
    bad = (
        s for s in later if any(r.status == "nan" for r in suspects(reference, graphed, s).values())
    )
    return steps, sorted({*(s for s in listed if s < first), *steps, *islice(bad, 1)}), keys
