"""Chooses the size of each kind of parallelism so that a job needs only a few ranks."""

from math import lcm

from ....core.limits import USUAL_RANKS
from .graphs import holds_experts
from .job import Flags, Job
from .names import CONTEXT, EXPERT, EXPERT_OVERLAP, EXPERT_TENSOR, PIPELINE, TENSOR

DATA = "--data-parallel-size"
"""A key of `Sizes`, but not a real flag: Megatron gives data parallelism the remaining ranks."""
Sizes = dict[str, int]
_BY_PRIORITY = (PIPELINE, EXPERT, TENSOR, CONTEXT, EXPERT_TENSOR, DATA)
_QUICK_RANKS = 4
_FOR_DATA_PARALLELISM = (
    *("--use-distributed-optimizer", "--overlap-grad-reduce"),
    *("--use-megatron-fsdp", "--use-torch-fsdp2"),
)
NEEDED_BY = {
    PIPELINE: ("--defer-embedding-wgrad-compute", "--overlap-param-gather-with-optimizer-step"),
    EXPERT: (EXPERT_OVERLAP, "--delay-wgrad-compute", "--ep-overlap-early-attn-memory-release"),
    TENSOR: ("--distribute-saved-activations",),
}
"""For each kind of parallelism, the flags that cannot be used without it."""


def sizes_of(flags: Flags, replicas: int = 1) -> Sizes:
    """Return the job's size for each kind of parallelism. `replicas` is the data-parallel size."""
    kinds = (kind for kind in _BY_PRIORITY if kind in flags or kind not in (EXPERT_TENSOR, DATA))
    return {kind: max(1, flags.number(kind, 1)) for kind in kinds} | {DATA: replicas}


def ranks_of(sizes: Sizes) -> int:
    """Return the fewest ranks that these sizes need. Experts reuse the other layers' ranks."""
    experts = sizes[EXPERT] * sizes.get(EXPERT_TENSOR, sizes[TENSOR])
    return sizes[PIPELINE] * lcm(sizes[TENSOR] * sizes[CONTEXT] * sizes[DATA], experts)


def replicas_of(sizes: Sizes, ranks: int = 0) -> int:
    """Return the data-parallel size on `ranks` ranks, or on the fewest that the sizes need."""
    return max(ranks, ranks_of(sizes)) // (sizes[PIPELINE] * sizes[TENSOR] * sizes[CONTEXT])


def _only_eager_experts_need_more(job: Job, own: Sizes) -> bool:
    """Return whether only tensor parallelism of ungraphed experts needs over `_QUICK_RANKS`.

    Together with expert parallelism it triples the time of a step, and it is outside every graph.
    """
    if EXPERT_TENSOR not in own or job.world_size == 0 or holds_experts(job.flags):
        return False
    pairs = {kind: min(size, 2) for kind, size in own.items()}
    return ranks_of(pairs | {EXPERT_TENSOR: 1}) <= _QUICK_RANKS < ranks_of(pairs)


def fit_parallelism(job: Job, ranks: int | None, wants_middle_stage: bool) -> Sizes:
    """Reduce the job's parallel sizes in place, and return them.

    In order of priority, each kind that the job uses gets size 2 while the ranks suffice. The
    pipeline gets 3 if `wants_middle_stage`. Sizes grow further only if the user gave `ranks`. A
    kind that does not fit is recorded in `job.unchecked`.
    """
    flags, limit = job.flags, ranks or USUAL_RANKS
    own = sizes_of(flags)
    own[DATA] = replicas_of(own, job.world_size or 0)
    is_known = own[DATA] > 1
    if not ranks and not wants_middle_stage and _only_eager_experts_need_more(job, own):
        limit = _QUICK_RANKS
    if job.world_size == 0 or (not job.world_size and flags.keys() & _FOR_DATA_PARALLELISM):
        own[DATA] = max(own[DATA], 2)

    sizes = dict.fromkeys(own, 1)

    def grow(kind: str, *wanted: int) -> None:
        fitting = (size for size in wanted if ranks_of(sizes | {kind: size}) <= limit)
        sizes[kind] = next(fitting, sizes[kind])

    for kind in own:
        grow(kind, min(own[kind], 2))
    if wants_middle_stage:
        grow(PIPELINE, min(own[PIPELINE], 3))
    for kind in own if ranks else ():
        most = limit if kind == DATA else min(own[kind], limit)
        larger = range(most, sizes[kind], -1)
        grow(kind, *(n for n in larger if kind in (PIPELINE, DATA) or own[kind] % n == 0))
    sizes[DATA] = replicas_of(sizes)

    for kind, size in sizes.items():
        if kind in flags:
            flags.put(kind, size)
        if size == 1 < own[kind] and (kind != DATA or is_known):
            needed = ranks_of(sizes | {kind: 2})
            for flag in (kind, *filter(flags.__contains__, NEEDED_BY.get(kind, ()))):
                job.unchecked[flag] = (
                    f"it needs {needed} ranks with the other parallelism; pass --ranks {needed}"
                )
            flags.remove(*NEEDED_BY.get(kind, ()))
    return sizes
