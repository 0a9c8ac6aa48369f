"""The digest of `digest.py` in one pass over a large tensor on a GPU, with no copy of it."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

# A program takes the same block of several pieces, so it loads the weights of its places once.
_BLOCK, _PIECES_PER_PROGRAM = 1024, 8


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
    PIECES: tl.constexpr,
) -> None:
    places = tl.program_id(0) % (PIECE // BLOCK) * BLOCK + tl.arange(0, BLOCK)
    first_piece = tl.program_id(0).to(tl.int64) // (PIECE // BLOCK) * PIECES
    sums, largest = tl.zeros([BLOCK], tl.int64), tl.zeros([BLOCK], tl.int32)
    for number in tl.static_range(PIECES):
        indices = (first_piece + number) * PIECE + places
        block = tl.load(values + indices, mask=indices < count, other=0.0)
        # As whole numbers, magnitudes keep their order, and NaN is above infinity.
        magnitudes = block.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        words = tl.where(magnitudes == 0, 0, block.to(WORD, bitcast=True).to(tl.int32))
        sums += words.to(tl.int64) * tl.load(weights + PIECE + (first_piece + number) % PIECE)
        largest = tl.maximum(largest, magnitudes)
    tl.atomic_add(checksums + slot, tl.sum(sums * tl.load(weights + places)), sem="relaxed")
    tl.atomic_max(peaks + slot, tl.max(largest), sem="relaxed")


def digest(tensors: Sequence[Tensor], weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each tensor's checksum and peak."""
    checksums = weights.new_zeros(len(tensors))
    peaks = weights.new_zeros(len(tensors), dtype=torch.int32)
    piece = weights.shape[1]
    for slot, tensor in enumerate(tensors):
        count, word = tensor.numel(), tl.int32 if tensor.itemsize == 4 else tl.int16
        programs = triton.cdiv(count, piece * _PIECES_PER_PROGRAM) * (piece // _BLOCK)
        _kernel[(programs,)](
            *(tensor.contiguous(), count, weights, checksums, peaks, slot),
            *(word, piece, _BLOCK, _PIECES_PER_PROGRAM),
        )
    return checksums, peaks.view(torch.float32).double()
