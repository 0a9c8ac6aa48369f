"""How many workers there are, and on which GPUs."""

from collections.abc import Sequence

from ..core.case import Case
from ..core.limits import STEPS_IN_MEMORY
from ..devices import machine
from ..devices.machine import Gpu

_BYTES_PER_WORKER = 3 << 30  # for its CUDA context, workspaces and allocator cache
_BYTES_PER_SPARE = 3 << 29  # the same, before it has a case
_BYTES_PER_ELEMENT = 24  # up to four bytes, in three runs, each flattened once


def place_workers(
    gpus: Sequence[Gpu], cases: Sequence[Case], jobs: int | None, first_gpu: int
) -> tuple[list[Gpu | None], dict[Gpu, int]]:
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
