"""Digests of tensors, made on their device without waiting for it.

A checksum is the sum, modulo 2^64, of a tensor's words of up to 32 bits, each times an odd weight.
A long tensor is cut into pieces, and a word's weight is the product of two random numbers: one for
its place in the piece, and one for the piece. So any change to one word changes the checksum. Any
other change that was not computed from the weights goes unseen with a chance below 10^-8. The two
signs of zero count as one number, as in the comparison.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, reduce
from typing import NamedTuple

import torch
from torch import Tensor

_PIECE = 1 << 17  # elements of one tensor that are weighed at a time
_BATCH = 1 << 22  # elements of all tensors: this bounds the memory that digesting takes
_FUSED_FROM = 1 << 20  # elements; for smaller tensors, a launch each costs more than it saves
_FUSED_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_FLOAT4 = getattr(torch, "float4_e2m1fn_x2", None)  # from torch 2.8
_WORDS = {1: torch.uint8, 2: torch.int16}


class Digest(NamedTuple):
    """A tensor's summary, by which two tensors can be compared without keeping either."""

    form: tuple[torch.dtype, torch.Size]
    checksum: int
    peak: float
    """The largest magnitude, which is NaN if any element is. It is 0 for integer tensors."""


class PendingDigests:
    """The digests of some tensors, still on their devices."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._forms = [(tensor.dtype, tensor.shape) for tensor in tensors]
        with torch._C._DisableAutocast():  # The caller's autocast would convert the tensors.
            self._parts = self._launch(list(map(unpacked, tensors)))

    def _launch(self, tensors: Sequence[Tensor]) -> list[tuple[list[int], Tensor, Tensor]]:
        """Return, for each device, the indices of its tensors, their checksums and their peaks."""
        alike: defaultdict[object, list[int]] = defaultdict(list)
        large: defaultdict[torch.device, list[int]] = defaultdict(list)
        for index, tensor in enumerate(tensors):
            if _is_for_fused_kernel(tensor):
                large[tensor.device].append(index)
            else:
                alike[tensor.device, self._forms[index]].append(index)
        places: defaultdict[torch.device, list[int]] = defaultdict(list)
        parts: defaultdict[torch.device, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for device, indices in large.items():
            places[device] += indices
            parts[device].append(_digest_fused([tensors[index] for index in indices]))
        for indices in alike.values():
            first = tensors[indices[0]]
            size = max(1, _BATCH // max(1, first.numel()))
            places[first.device] += indices
            for start in range(0, len(indices), size):
                batch = [tensors[index] for index in indices[start : start + size]]
                rows = torch.stack(batch).reshape(len(batch), first.numel())
                parts[first.device].append(_digest_rows(rows))
        return [
            (places[device], torch.cat([c for c, _ in found]), torch.cat([p for _, p in found]))
            for device, found in parts.items()
        ]

    @property
    def gpus(self) -> list[torch.device]:
        """The GPUs that hold some of the digests."""
        return [checksums.device for _, checksums, _ in self._parts if checksums.is_cuda]

    def copy(self) -> "PendingDigests":
        """Return a copy of the current values, which a graph would overwrite at its next replay."""
        copied = PendingDigests([])
        copied._forms = self._forms
        copied._parts = [(indices, c.clone(), p.clone()) for indices, c, p in self._parts]
        return copied

    def fetch(self) -> list[Digest]:
        """Wait for the devices, and return the digests in the order of the tensors."""
        found = {
            index: Digest(self._forms[index], checksum, peak)
            for indices, checksums, peaks in self._parts
            for index, checksum, peak in zip(
                indices, checksums.tolist(), peaks.tolist(), strict=True
            )
        }
        return [found[index] for index in range(len(found))]


def fetch_checksum(tensor: Tensor) -> int:
    """Return one tensor's checksum. This waits for the tensor's device."""
    [digest] = PendingDigests([tensor.detach().resolve_conj().resolve_neg()]).fetch()
    return digest.checksum


def checksum_on_device(tensor: Tensor) -> Tensor:
    """Return the checksum of a tensor's digest as a tensor of one element, without waiting."""
    tensor = unpacked(tensor.detach().resolve_conj().resolve_neg())
    with torch._C._DisableAutocast():
        if _is_for_fused_kernel(tensor):
            return _digest_fused([tensor])[0]
        rows = _as_real(tensor.reshape(1, -1))
        rows = (rows + 0 if rows.is_floating_point() else rows).contiguous()
        if rows.nbytes > _PIECE:
            return _checksums(rows)
        words = rows.view(_WORDS.get(rows.itemsize, torch.int32))  # It is all one piece.
        return (words * _weights_of_first_piece(rows.device)[: words.shape[1]]).sum(1)


def unpacked(tensor: Tensor) -> Tensor:
    """Return a tensor of 4-bit floats as one of bytes, since torch has no operations for it."""
    return tensor.view(torch.uint8) if tensor.dtype is _FLOAT4 else tensor


def prepare_for_capture(device: torch.device) -> None:
    """Put the checksum weights on the device now, since that cannot be done during a capture."""
    _weights_of_first_piece(device)


def _is_for_fused_kernel(tensor: Tensor) -> bool:
    is_large = tensor.is_cuda and tensor.numel() >= _FUSED_FROM
    return is_large and tensor.dtype in _FUSED_TYPES and _triton_works(tensor.device)


@cache
def _triton_works(device: torch.device) -> bool:
    try:
        _digest_fused([torch.zeros(16, dtype=torch.float32, device=device)])
    except Exception:  # Triton or its C compiler is missing. The checksums are the same.
        return False
    return True


def _digest_fused(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    from .fused_digest import digest

    with torch.cuda.device(tensors[0].device):
        return digest(tensors, _weights(tensors[0].device))


def _digest_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's checksum and peak. The rows are a copy, which this may change."""
    rows = _as_real(rows)
    if rows.is_floating_point() and rows.numel():
        peaks = rows.add_(0).abs().amax(1).double()  # adding zero turns -0 into 0
    else:
        peaks = rows.new_zeros(len(rows), dtype=torch.float64)
    return _checksums(rows), peaks


def _as_real(rows: Tensor) -> Tensor:
    if rows.is_complex():
        rows = torch.view_as_real(rows).flatten(1)
    if rows.is_floating_point() and rows.itemsize == 1:
        rows = rows.float()  # exact, and FP8 has no arithmetic
    return rows


def _checksums(rows: Tensor) -> Tensor:
    words = rows.view(_WORDS.get(rows.itemsize, torch.int32)) if rows.numel() else rows.int()
    of_places, of_pieces = _weights(rows.device)
    sums = [
        piece.long().mul_(of_places[: piece.shape[1]]).sum(1) for piece in words.split(_PIECE, 1)
    ]
    # Beyond 2^34 words, the weights of the pieces repeat.
    terms = (total.mul_(of_pieces[index % _PIECE]) for index, total in enumerate(sums))
    checksums: Tensor = reduce(Tensor.add_, terms)
    return checksums


@cache
def _weights_of_first_piece(device: torch.device) -> Tensor:
    weights = _weights(device)
    return weights[0] * weights[1, 0]


@cache
def _weights(device: torch.device) -> Tensor:
    """Return a row of weights for the places in a piece, and a row for the pieces."""
    generator = torch.Generator().manual_seed(0)
    drawn = torch.randint(-(2**63), 2**63 - 1, (2, _PIECE), generator=generator, device="cpu")
    return (drawn | 1).to(device)
