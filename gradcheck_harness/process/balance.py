"""Spreading cases evenly: over workers, and over shards."""

import re
from collections.abc import Iterable, Iterator, Sequence

from ..core.case import Case
from ..core.errors import UsageError
from ..core.expectation import Planned
from ..core.workload import workload_of


def batches(cases: Iterable[Case]) -> Iterator[list[Case]]:
    """Yield batches of cases that share a reference run, the most costly batch first."""
    groups: dict[int, list[Case]] = {}
    for case in cases:
        # The hash alone keeps this small; a collision would only put two batches together.
        groups.setdefault(hash(workload_of(case).reference(case).case_for(case)), []).append(case)
    yield from sorted(groups.values(), key=lambda group: group[0].cost, reverse=True)


def parse_shard(text: str) -> tuple[int, int]:
    """Parse `I/N` into a shard's number, counted from 1, and the number of shards."""
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"--shard {text} is not I/N with I from 1 to N. Write one such as 2/4.")
    return int(match[1]), int(match[2])


def shard(planned: Sequence[Planned], index: int, count: int) -> list[Planned]:
    """Return one shard's cases. Shards differ in size by at most one case, and little in time."""
    if count > len(planned):
        raise UsageError(f"{count} shards of {len(planned)} cases leave some empty. Use fewer.")
    ranked = sorted(planned, key=lambda item: item.case.cost, reverse=True)
    # Dealt back and forth, so that no shard always gets the longest of a round.
    seats = index - 1, 2 * count - index
    mine = [item for rank, item in enumerate(ranked) if rank % (2 * count) in seats]
    return sorted(mine, key=lambda item: item.position)
