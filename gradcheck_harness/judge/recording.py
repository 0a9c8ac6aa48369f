"""All that one run recorded, on every rank. Its memory does not grow with its steps."""

import io
import os
import pickle
import tempfile
import weakref
from array import array
from collections import defaultdict
from typing import IO, Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from ..cases.limits import STEPS_IN_MEMORY
from .digest import Digest
from .recorder import Key, Remarks, Step
from .results import Compared

Tensors = dict[Key, Tensor | None]


class Recording:
    """The first few steps stay in memory, and the rest go to a temporary file."""

    def __init__(self, ranks: int) -> None:
        self.remarks = [Remarks() for _ in range(ranks)]
        self._digests = [_Spool() for _ in range(ranks)]
        self._whole = [_Spool() for _ in range(ranks)]
        self._whole_at: list[dict[int, int]] = [{} for _ in range(ranks)]
        self._layouts: dict[tuple[tuple[Key, Any], ...], int] = {}
        self._last_steps: list[dict[Key, int]] = [{} for _ in range(ranks)]
        self._loaded: dict[int, Tensors] = {}

    def receive(self, step: Step) -> None:
        layout = tuple((key, digest and digest.form) for key, digest in step.digests.items())
        numbers = [digest and digest[1:] for digest in step.digests.values()]
        self._digests[step.rank].append(
            (self._layouts.setdefault(layout, len(self._layouts)), numbers)
        )
        self._last_steps[step.rank].update(dict.fromkeys(step.digests, step.number))
        if step.whole is not None:
            spool = self._whole[step.rank]
            self._whole_at[step.rank][step.number] = len(spool)
            spool.append(Packed(step.whole))

    @property
    def steps(self) -> range:
        """The steps that any rank ended."""
        return range(1, max(map(len, self._digests)) + 1)

    def last_steps(self) -> dict[Key, int]:
        return {key: step for of_rank in self._last_steps for key, step in of_rank.items()}

    def digests(self, step: int) -> dict[Key, Digest | None]:
        layouts, found = list(self._layouts), {}
        for spool in (spool for spool in self._digests if step <= len(spool)):
            index, numbers = spool[step - 1]
            for (key, form), pair in zip(layouts[index], numbers, strict=True):
                found[key] = pair and Digest(form, *pair)
        return found

    def whole(self, step: int) -> Tensors:
        """Return the step's tensors on the host, or none if it was not kept."""
        if step not in self._loaded:
            self._loaded = {s: tensors for s, tensors in self._loaded.items() if abs(s - step) == 1}
            self._loaded[step] = {
                key: tensor
                for spool, places in zip(self._whole, self._whole_at, strict=True)
                if step in places
                for key, tensor in _on_host(spool[places[step]].tensors).items()
            }
        return self._loaded[step]

    def with_tensors_of(self, other: "Recording") -> "Recording":
        """Return these digests beside the whole tensors of a second run."""
        both = Recording(0)
        vars(both).update(vars(self), _whole=other._whole, _whole_at=other._whole_at, _loaded={})
        return both


def compared_tensors(*recordings: Recording) -> list[Compared]:
    last: dict[Key, int] = {}
    for recording in recordings:
        for key, step in recording.last_steps().items():
            last[key] = max(step, last.get(key, 0))
    return [Compared(k.name, k.kind, step, k.rank) for k, step in last.items() if k.role != "later"]


class Packed:
    """Tensors that pickle as one block of host memory, whatever their device."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    def __getstate__(self) -> bytes:
        torch.save(_on_host(self.tensors), buffer := io.BytesIO())
        return buffer.getvalue()

    def __setstate__(self, state: bytes) -> None:
        self.tensors = torch.load(io.BytesIO(state), weights_only=False)


def _on_host(tensors: Tensors) -> Tensors:
    """Move them in a few large copies."""
    groups: defaultdict[object, dict[Key, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if tensor is not None and not tensor.is_cpu:
            groups[tensor.dtype, tensor.device][key] = tensor
    moved = dict(tensors)
    for group in groups.values():
        parts = list(group.values())
        flat = _flatten_dense_tensors(parts).cpu()
        for (key, like), part in zip(
            group.items(), _unflatten_dense_tensors(flat, parts), strict=True
        ):
            moved[key] = part.view(like.shape)
    return moved


class _Spool:
    """A list whose later items lie in a file. The file has no name, so no kill leaves it behind."""

    def __init__(self) -> None:
        self._first: list[Any] = []
        self._offsets = array("q")
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return len(self._first) + len(self._offsets)

    def append(self, item: object) -> None:
        if len(self._first) < STEPS_IN_MEMORY:
            self._first.append(item)
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 - closed with this object
            weakref.finalize(self, self._file.close)
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        pickle.dump(item, self._file)

    def __getitem__(self, index: int) -> Any:
        if self._file is None or index < len(self._first):
            return self._first[index]
        self._file.seek(self._offsets[index - len(self._first)])
        return pickle.load(self._file)
