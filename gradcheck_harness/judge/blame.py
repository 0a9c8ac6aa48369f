"""Finding the rank that went wrong first, and the common mistake that explains it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from ..core.failure import Mistake, WrongNumbers
from ..core.origin import Origin
from ..core.results import AT_END, TensorRow
from ..core.wording import at
from ..record.recording import Recording
from ..record.remarks import Remarks, Suspicion
from .compare import wide

_NEGLIGIBLE = 1e-3
_STEPS_TO_SHOW = 2  # a stale copy of the weights is right until their next update


def first_rank(
    reference: Recording, graphed: Recording, wrong: Sequence[TensorRow]
) -> tuple[int, set[int]]:
    """Return the rank to blame, and the ranks whose own gradients were right.

    Ranks that average their gradients all go wrong at once, so this compares each rank's
    contribution from before the averaging.
    """
    step = wrong[0].step
    ranks = list(dict.fromkeys(row.rank for row in wrong if row.step == step))
    theirs, errors = graphed.whole(step), dict[int, float]()
    for key, shares in reference.whole(step).items():
        if key.role == "shares" and shares is not None and (others := theirs.get(key)) is not None:
            gap = (wide(shares.sum(0)) - wide(others.sum(0))).norm().nan_to_num(math.inf)
            errors[key.rank] = max(errors.get(key.rank, 0.0), float(gap))
    largest = max(errors.values(), default=0.0)
    right = {rank for rank, error in errors.items() if error < _NEGLIGIBLE * largest}
    suspects = [rank for rank in ranks if rank not in right] or ranks

    def weight_of_evidence(rank: int) -> tuple[bool, int]:
        """Prefer a rank with a suspected mistake, and then the deepest wrong layer.

        A wrong backward pass also spoils the gradients of every earlier layer.
        """
        own = (row for row in wrong if (row.step, row.rank, row.kind) == (step, rank, "param_grad"))
        depth = max((graphed.remarks[rank].depths.get(row.tensor, 0) for row in own), default=0)
        return bool(_timely(graphed, rank, (step, step))), depth

    blamed = max(suspects, key=weight_of_evidence)
    return blamed, right - {blamed}


def with_mistake(
    failure: WrongNumbers, graphed: Recording, reference: Recording, steps: tuple[int, int]
) -> WrongNumbers:
    """Return the failure with a mistake whose sign first appeared as the runs diverged, if any.

    `steps` holds the first step that differs and the first that is wrong. These are two different
    steps only under a tolerance.
    """
    remarks, timely = graphed.remarks[failure.rank], _timely(graphed, failure.rank, steps)
    timely += _timely(reference, failure.rank, steps)
    fitting = [s for s in timely if _can_cause(s, failure, remarks)]
    if not fitting and (write := remarks.stray_write) and write.tensor:
        subject = f"{write.tensor}, which was freed{at(write.place)}"
        return replace(failure, mistake="freed tensor", subject=subject, place=write.used_at)
    if not fitting:
        return failure
    found = min(fitting, key=lambda suspicion: get_args(Mistake).index(suspicion.mistake))
    return replace(
        failure,
        mistake=found.mistake,
        subject=found.subject,
        place=found.place,
        source_line=found.line,
    )


def with_origin(failure: WrongNumbers, origin: Origin, is_tolerated: bool) -> WrongNumbers:
    """Return the failure with its origin, whose line becomes its place if it has none."""
    failure = replace(failure, origin=origin, is_origin_tolerated=is_tolerated)
    if failure.place or not origin.lines:
        return failure
    return replace(failure, place=origin.lines[0].place, source_line=origin.lines[0].text)


def _timely(run: Recording, rank: int, steps: tuple[int, int]) -> list[Suspicion]:
    """Return the rank's suspicions that arose at the right time to explain the difference."""
    return [
        s for s in run.remarks[rank].suspicions if steps[0] - _STEPS_TO_SHOW <= s.step <= steps[1]
    ]


def _can_cause(suspicion: Suspicion, failure: WrongNumbers, remarks: Remarks) -> bool:
    if suspicion.mistake == "advanced buffer":
        attribute = failure.tensor.removesuffix(AT_END).rpartition(".")[2]
        return failure.tensor_kind == "state" and attribute in remarks.advanced_buffers
    if suspicion.mistake == "host draw":
        return True
    if suspicion.mistake in ("rebound input", "overwritten output"):
        return failure.tensor_kind in ("param_grad", "output")
    if suspicion.mistake == "frozen hyperparameter":
        return failure.tensor_kind == "weight"
    return failure.tensor_kind == "param_grad" or suspicion.mistake == "rebound weights"
