"""Drawing random legal stacks from a seed."""

import random
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ....core.errors import UsageError
from ....core.workload import make_case
from ..case import StackCase

_FRAME = [name for name, axis in StackCase.axes().items() if axis.always_drawn]
"""The axes that get a value in every draw, such as the counts and the schedule."""
_FRAMES_PER_DRAW = 30
_MOST_MISSES = 2000


def random_cases(seed: int, fixed: Mapping[str, list[Any]]) -> Iterator[StackCase]:
    """Yield legal cases without end. An axis in `fixed` takes only the values listed there."""
    draw = random.Random(seed)
    options = {
        name: values for name, axis in StackCase.axes().items() if (values := axis.drawn_values())
    }
    misses = 0
    while misses < _MOST_MISSES:
        # Turn on only a few features at a time. Otherwise the commonest defect would mask all
        # others.
        feature_rate = draw.choice((0.1, 0.2, 0.35))
        features = {
            name: draw.choice(
                [value for value in values if value != StackCase.axes()[name].default]
            )
            for name, values in options.items()
            if name not in _FRAME and draw.random() < feature_rate
        }
        # Redraw the frame until it is legal with these features. Otherwise features with many
        # requirements would rarely be tested.
        for _ in range(_FRAMES_PER_DRAW):
            row = features | {name: draw.choice(options[name]) for name in _FRAME}
            counts = row["chunks"] if draw.random() < 0.2 else 1  # Most stacks have even chunks.
            row["layers"] = tuple(draw.randint(1, 3) for _ in range(counts))
            if case := _legal(row, fixed, draw):
                misses = 0
                yield case
                break
        else:
            misses += 1
    raise UsageError(
        "no legal case has the values that the flags give. Check them with `gradcheck list`."
    )


def _legal(
    row: dict[str, Any], fixed: Mapping[str, list[Any]], draw: random.Random
) -> StackCase | None:
    if "order" in fixed:
        row = {k: v for k, v in row.items() if k not in ("chunks", "microbatches", "schedule")}
    row |= {name: draw.choice(values) for name, values in fixed.items()}
    if row["pp_rank"] == "all":
        row["pp_rank"] = draw.randrange(row["pp_size"])
    case = None
    with suppress(UsageError):
        case = make_case(row)
    if case is not None and not isinstance(case, StackCase):
        raise UsageError(
            "a hunt draws only stacks. Check a script with `gradcheck run`, and Megatron with "
            "`gradcheck verify configs/megatron-jobs.toml`."
        )
    return None if case is None or case.why_refused() else case
