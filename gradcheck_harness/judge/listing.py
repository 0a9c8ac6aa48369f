"""The steps of a long case that get rows in its report. Every step is compared all the same."""

from collections.abc import Iterable

from ..cases.limits import MAX_LISTED_STEPS
from .results import TensorRow, severity


def listed_steps(steps: range, rows: Iterable[TensorRow]) -> list[int]:
    """Choose from the rows of all steps, which pass by once and need not have sizes.

    Listed are the first and last step; the first to differ, to be wrong, to have a wrong gradient
    and to turn non-finite, each with the step before; the two with the largest errors; and steps
    at doubling distances from the first wrong one, which show how the error grows.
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
