"""Reduces a job's sizes: each kind of parallelism, and then its widths, experts and batch.

The job then needs only a few ranks. A width that is small and divides evenly is kept.
"""

from math import lcm

from ....core.limits import USUAL_RANKS
from .depth import chunks_of
from .graphs import holds_experts
from .hybrid import fit_mixers
from .job import Flags, Job
from .names import (
    BUCKET_SIZE,
    CONTEXT,
    EXPERT,
    EXPERT_OVERLAP,
    EXPERT_TENSOR,
    EXPERTS,
    FSDP,
    GLOBAL_BATCH,
    GRAD_OVERLAP,
    GROUP,
    HEADS,
    HIDDEN,
    MICRO_BATCH,
    PIPELINE,
    POSITIONS,
    SEQUENCE,
    TENSOR,
    WARM_UP,
)

DATA = "--data-parallel-size"
"""A key of `Sizes`, but not a real flag: Megatron gives data parallelism the remaining ranks."""
Sizes = dict[str, int]
PARALLELISM = (PIPELINE, EXPERT, TENSOR, CONTEXT, EXPERT_TENSOR, DATA)
"""The kinds of parallelism, in the order in which fitting gives them ranks."""
_QUICK_RANKS = 4
_FOR_DATA_PARALLELISM = (
    *("--use-distributed-optimizer", GRAD_OVERLAP),
    *FSDP,
)
NEEDED_BY = {
    PIPELINE: ("--defer-embedding-wgrad-compute", "--overlap-param-gather-with-optimizer-step"),
    EXPERT: (EXPERT_OVERLAP, "--delay-wgrad-compute", "--ep-overlap-early-attn-memory-release"),
    TENSOR: ("--distribute-saved-activations",),
}
"""For each kind of parallelism, the flags that cannot be used without it."""
WARM_UP_STEPS = 2
_BLOCK = 128  # Block-scaled FP8 needs each rank's part of a matrix to be a multiple of this.
_INNER_WIDTHS = ("--ffn-hidden-size", "--moe-shared-expert-intermediate-size")
_NARROW_WIDTHS = ("--q-lora-rank", "--kv-lora-rank", "--moe-latent-size")
_CEILINGS = {
    "--kv-channels": 256,
    "--make-vocab-size-divisible-by": 128,
    "--num-layers-at-start-in-bf16": 1,
    "--num-layers-at-end-in-bf16": 1,
    "--cpu-offloading-num-layers": 1,
    "--recompute-num-layers": 1,
    WARM_UP: WARM_UP_STEPS,
    "--manual-gc-interval": 2,
    "--check-weight-hash-across-dp-replicas-interval": WARM_UP_STEPS + 2,
    MICRO_BATCH: 2,
}
_GROUPS = "--num-query-groups"


def sizes_of(flags: Flags, replicas: int = 1) -> Sizes:
    """Return the job's size for each kind of parallelism. `replicas` is the data-parallel size."""
    kinds = (kind for kind in PARALLELISM if kind in flags or kind not in (EXPERT_TENSOR, DATA))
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
    if EXPERT_TENSOR not in own or holds_experts(job.flags):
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
    if not job.world_size and flags.keys() & _FOR_DATA_PARALLELISM:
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


def fit_sizes(flags: Flags, sizes: Sizes) -> None:
    """Reduce the model's widths, sequence length and experts, for the parallel sizes `sizes`."""
    tensor, context = sizes[TENSOR], sizes[CONTEXT]
    for flag, most in _CEILINGS.items():
        _shrink(flags, flag, most)
    _fit_attention(flags, tensor * context)
    fit_mixers(flags, tensor * context)
    for flag in _INNER_WIDTHS:
        _shrink(flags, flag, _BLOCK * max(4, 2 * tensor), tensor)
    for flag in _NARROW_WIDTHS:
        _shrink(flags, flag, _BLOCK * tensor, tensor)
    _shrink(flags, SEQUENCE, _BLOCK * tensor * context, tensor * context * min(context, 2))
    flags.put(POSITIONS, flags.number(SEQUENCE))
    if "--window-size" in flags:  # The window must stay shorter than the sequence to matter.
        sides = flags.text("--window-size").strip("()[]").split(",")
        most = max(1, flags.number(SEQUENCE) // 4)
        fitted = (min(int(side), most) if side.strip().isdecimal() else side for side in sides)
        flags.put("--window-size", ",".join(map(str, fitted)))
    if flags.number(EXPERTS):
        _fit_experts(flags, sizes)
    else:  # Logs of older Megatron releases show this setting even for a dense model.
        flags.remove("--moe-ffn-hidden-size")
    if GRAD_OVERLAP in flags and "--ddp-num-buckets" not in flags:
        # With a larger bucket, the small model's gradients would all wait for a single reduction.
        bucket = 4 * flags.number(HIDDEN) ** 2
        flags.put(BUCKET_SIZE, min(flags.number(BUCKET_SIZE, bucket), bucket))


def _fit_attention(flags: Flags, splits: int) -> None:
    """Reduce the heads and the hidden size. The heads must divide among `splits` ranks."""
    heads, hidden = flags.number(HEADS), flags.number(HIDDEN)
    _shrink(flags, HEADS, lcm(4, 2 * splits), splits)
    fitted = flags.number(HEADS)
    _shrink(flags, HIDDEN, _BLOCK * fitted // 2 if fitted % 2 == 0 else _BLOCK * fitted, fitted)
    if "--kv-channels" not in flags and hidden // heads != flags.number(HIDDEN) // fitted:
        # Keep the size of a head, because it selects the attention kernel.
        flags.put("--kv-channels", min(hidden // heads, 256))
    if (groups := flags.number(_GROUPS)) > 1:
        shared = fitted // 2 if groups < heads and fitted % (2 * splits) == 0 else fitted
        stays = fitted == heads and groups % splits == 0
        flags.put(_GROUPS, groups if stays else shared)
    keys, values = "--linear-num-key-heads", "--linear-num-value-heads"
    if keys in flags or values in flags:
        ratio = 2 if flags.number(values) > flags.number(keys) else 1
        flags.put(keys, 2 * splits)
        flags.put(values, 2 * splits * ratio)


def _fit_experts(flags: Flags, sizes: Sizes) -> None:
    groups = 2 if flags.number("--moe-router-group-topk") else 1
    _shrink(flags, EXPERTS, 2 * lcm(2, sizes[EXPERT]) * groups, lcm(sizes[EXPERT], groups))
    _shrink(flags, "--moe-router-topk", 2)
    if groups > 1:
        flags.put("--moe-router-num-groups", groups)
        flags.put("--moe-router-group-topk", 1)
    splits = sizes.get(EXPERT_TENSOR, sizes[TENSOR])
    _shrink(flags, "--moe-ffn-hidden-size", _BLOCK * max(2, splits), splits)


def fit_batch(flags: Flags, sizes: Sizes, own_microbatches: int) -> None:
    """Set the global batch size for a job that originally had `own_microbatches` per step.

    If the original had enough, the fitted job keeps more microbatches than the first pipeline
    rank's warm-up takes, so that the schedule reaches its steady state.
    """
    ranks, chunks = sizes[PIPELINE], chunks_of(flags)
    group = flags.number(GROUP, ranks) if chunks > 1 else 1
    warm_up = 2 * (ranks - 1) + (chunks - 1) * group if chunks > 1 else ranks - 1
    microbatches = _rounded_up(min(max(1, own_microbatches), max(4, warm_up + 2)), group)
    flags.put(GLOBAL_BATCH, microbatches * flags.number(MICRO_BATCH) * sizes[DATA])


def _shrink(flags: Flags, flag: str, most: int, multiple: int = 1) -> None:
    """If the flag is present, cap its value at `most` and round that up to a multiple."""
    if flag in flags:
        flags.put(flag, _rounded_up(min(flags.number(flag), most), multiple))


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
