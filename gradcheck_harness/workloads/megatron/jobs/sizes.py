"""Reduces a job's widths, experts and batch. A size that is small and divides evenly is kept."""

from math import lcm

from .depth import chunks_of
from .job import Flags
from .names import (
    CONTEXT,
    EXPERT,
    EXPERT_TENSOR,
    EXPERTS,
    GLOBAL_BATCH,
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
from .parallel import DATA, Sizes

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
    MICRO_BATCH: 2,
}
_GROUPS = "--num-query-groups"


def fit_sizes(flags: Flags, sizes: Sizes) -> None:
    """Reduce the model's widths, sequence length and experts, for the parallel sizes `sizes`."""
    tensor, context = sizes[TENSOR], sizes[CONTEXT]
    for flag, most in _CEILINGS.items():
        _shrink(flags, flag, most)
    _fit_attention(flags, tensor * context)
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
    if "--overlap-grad-reduce" in flags and "--ddp-num-buckets" not in flags:
        # With a larger bucket, the small model's gradients would all wait for a single reduction.
        bucket = 4 * flags.number(HIDDEN) ** 2
        flags.put("--ddp-bucket-size", min(flags.number("--ddp-bucket-size", bucket), bucket))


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
    has_groups = flags.number("--moe-router-group-topk") > 0
    groups = 2 if has_groups else 1
    _shrink(flags, EXPERTS, 2 * lcm(2, sizes[EXPERT]) * groups, lcm(sizes[EXPERT], groups))
    _shrink(flags, "--moe-router-topk", 2)
    if has_groups:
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
    enough = max(4, warm_up + 2)
    microbatches = _rounded_up(min(max(1, own_microbatches), enough), group)
    flags.put(GLOBAL_BATCH, microbatches * flags.number(MICRO_BATCH) * sizes[DATA])


def _shrink(flags: Flags, flag: str, most: int, multiple: int = 1) -> None:
    """If the flag is present, cap its value at `most` and round that up to a multiple."""
    if flag in flags:
        flags.put(flag, _rounded_up(min(flags.number(flag), most), multiple))


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
