"""The digest of `digest.py` in one pass over a large tensor on a GPU, with no copy of it."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096  # it divides a piece


@triton.jit(do_not_specialize=["slot"])  # type: ignore[untyped-decorator]
def _kernel(
    values: tl.tensor,
    count: tl.tensor,
    weights: tl.tensor,
    checksums: tl.tensor,
    peaks: tl.tensor,
    slot: tl.tensor,
    WORD: tl.constexpr,
    PIECE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start, offsets = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    block = tl.load(values + start + offsets, mask=start + offsets < count, other=0.0)
    # As whole numbers, magnitudes keep their order, and NaN is above infinity.
    magnitudes = block.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    words = tl.where(magnitudes == 0, 0, block.to(WORD, bitcast=True).to(tl.int64))
    checksum = tl.sum(words * tl.load(weights + start % PIECE + offsets))
    checksum *= tl.load(weights + PIECE + start // PIECE % PIECE)
    tl.atomic_add(checksums + slot, checksum, sem="relaxed")
    tl.atomic_max(peaks + slot, tl.max(magnitudes), sem="relaxed")


def digest(tensors: Sequence[Tensor], weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each tensor's checksum and peak."""
    checksums = weights.new_zeros(len(tensors))
    peaks = weights.new_zeros(len(tensors), dtype=torch.int32)
    for slot, tensor in enumerate(tensors):
        count, word = tensor.numel(), tl.int32 if tensor.itemsize == 4 else tl.int16
        _kernel[(triton.cdiv(count, _BLOCK),)](
            *(tensor.contiguous(), count, weights, checksums, peaks, slot),
            *(word, weights.shape[1], _BLOCK),
        )
    return checksums, peaks.view(torch.float32).double()
