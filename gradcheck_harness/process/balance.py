"""Spreading work evenly: cases over workers and shards, and workers over GPUs."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..core.case import Case, Planned
from ..core.errors import UsageError
from ..core.limits import STEPS_IN_MEMORY
from ..core.workload import workload_of
from ..devices import machine

_BYTES_PER_WORKER = 3 << 30  # for its CUDA context, workspaces and allocator cache
_BYTES_PER_SPARE = 3 << 29  # the same, before it has a case
_BYTES_PER_ELEMENT = 24  # up to four bytes, in three runs, each flattened once


def batches(cases: Iterable[Case], runtime_of: Callable[[Case], object]) -> Iterator[list[Case]]:
    """Yield batches of cases that share a reference run, the most costly batch first.

    A worker serves one runtime, so all batches of one runtime come before those of the next.
    """
    by_runtime: dict[object, dict[int, list[Case]]] = {}
    for case in cases:
        # The hash alone keeps this small; a collision would only put two batches together.
        shared = hash(workload_of(case).reference(case).case_for(case))
        by_runtime.setdefault(runtime_of(case), {}).setdefault(shared, []).append(case)
    for groups in by_runtime.values():
        yield from sorted(groups.values(), key=lambda group: group[0].cost, reverse=True)


def place_workers(
    gpus: Sequence[machine.Gpu], cases: Sequence[Case], jobs: int | None, first_gpu: int
) -> tuple[list[machine.Gpu | None], dict[machine.Gpu, int]]:
    """Return the GPU of each worker, and how many spare workers each GPU then has room for."""
    cores = machine.usable_cores()
    if not gpus:
        return [None] * (jobs or cores), {}
    sizes = (case.elements_per_step * min(case.steps, STEPS_IN_MEMORY + 1) for case in cases)
    need = _BYTES_PER_WORKER + _BYTES_PER_ELEMENT * max(sizes, default=0)
    turns = [gpus[(first_gpu + turn) % len(gpus)] for turn in range(len(gpus))]
    if jobs:
        places = [turns[index % len(turns)] for index in range(jobs)]
    else:
        depths = range(1, cores + 1)
        roomy = [g for depth in depths for g in turns if depth * need <= (g.free_bytes or need)]
        places = roomy[:cores] or turns[:1]
    left = {gpu: (gpu.free_bytes or 0) - places.count(gpu) * need for gpu in places}
    return list(places), {g: min(places.count(g), left[g] // _BYTES_PER_SPARE) for g in left}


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
