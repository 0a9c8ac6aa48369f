"""All that one run recorded, on every rank. Its memory does not grow with its steps."""

import hashlib
import io
import os
import pickle
import sys
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Collection, Container
from typing import IO, Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from ..core.failure import TensorKind
from ..core.limits import STEPS_IN_MEMORY
from ..core.results import Compared
from .digest import Digest
from .recorder import PAIRED_ROLES, Key, Step
from .remarks import Remarks

Tensors = dict[Key, Tensor | None]


class Recording:
    """The steps of one run. The first few stay in memory, and the rest go to a temporary file."""

    def __init__(self, ranks: int = 1) -> None:
        self.remarks: list[Remarks] = []
        self.output = ""
        """The end of what a program printed."""
        self.changed: set[str] = set()
        """The names of the paired tensors that did not keep one value throughout."""
        self.ignored: Collection[str] = ()
        """The names of the paired tensors that a comparison with this run leaves out."""
        self._first_checksums: dict[tuple[str, int], int] = {}
        self._digests: list[_Spool] = []
        self._whole: list[_Spool] = []
        self._whole_at: list[dict[int, int]] = []
        self._layouts: dict[tuple[tuple[Key, Any], ...], int] = {}
        self._spans: list[dict[Key, tuple[int, int]]] = []
        self._loaded: dict[int, Tensors] = {}
        self._cut = sys.maxsize
        self._make_room(ranks)

    def _make_room(self, ranks: int) -> None:
        for _ in range(len(self._digests), ranks):
            self.remarks.append(Remarks())
            self._digests.append(_Spool())
            self._whole.append(_Spool())
            self._whole_at.append({})
            self._spans.append({})

    def receive(self, step: Step) -> None:
        """Store one rank's next step."""
        self._make_room(step.rank + 1)
        layout = tuple((key, digest and digest.form) for key, digest in step.digests.items())
        numbers = [digest and digest[1:] for digest in step.digests.values()]
        self._digests[step.rank].append(
            (self._layouts.setdefault(layout, len(self._layouts)), numbers)
        )
        spans, now = self._spans[step.rank], (step.number,)
        spans.update({key: (spans.get(key, now)[0], step.number) for key in step.digests})
        for key, digest in step.digests.items():
            if digest and key.role in PAIRED_ROLES:
                first = self._first_checksums.setdefault((key.stem, key.rank), digest.checksum)
                if digest.checksum != first:
                    self.changed.add(key.stem)
        if step.whole is not None:
            spool = self._whole[step.rank]
            self._whole_at[step.rank][step.number] = len(spool)
            spool.append(Packed(step.whole))

    @property
    def steps(self) -> range:
        """The numbers of the steps that at least one rank completed."""
        return range(1, min(max(self.step_counts), self._cut) + 1)

    @property
    def step_counts(self) -> list[int]:
        """How many steps each rank completed."""
        return list(map(len, self._digests))

    def end_at(self, step: int) -> None:
        """Leave later steps out of `steps` and `spans`."""
        self._cut = step

    def spans(self) -> dict[Key, tuple[int, int]]:
        """Return the first and the last step of each tensor."""
        return {
            key: (first, min(last, self._cut))
            for of_rank in self._spans
            for key, (first, last) in of_rank.items()
            if first <= self._cut
        }

    def digests(self, step: int) -> dict[Key, Digest | None]:
        """Return the digests of a step's tensors on all ranks."""
        layouts, found = list(self._layouts), {}
        for spool in (spool for spool in self._digests if step <= len(spool)):
            index, numbers = spool[step - 1]
            for (key, form), pair in zip(layouts[index], numbers, strict=True):
                found[key] = pair and Digest(form, *pair)
        return found

    def training_digest(self) -> str:
        """Return a hash of the gradients, weights and outputs of all steps, but not of names."""
        total = hashlib.sha256()
        for step in self.steps:
            trained = (d for key, d in self.digests(step).items() if d and key.kind != "state")
            total.update(repr(sorted(digest.checksum for digest in trained)).encode())
        return total.hexdigest()[:16]

    def whole(self, step: int) -> Tensors:
        """Return the step's full tensors on the host, or an empty dict if they were not kept."""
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
        """Return a recording with this run's digests and another run's full tensors."""
        both = Recording()
        vars(both).update(vars(self), _whole=other._whole, _whole_at=other._whole_at, _loaded={})
        return both


def compared_spans(reference: Recording, other: Recording) -> dict[Key, tuple[int, int]]:
    """Return the first and the last step in which each tensor was compared."""
    ours, theirs, spans = reference.spans(), other.spans(), {}
    for key in (key for key in ours | theirs if key.role != "replaced"):
        known = [run[key] for run in (ours, theirs) if key in run]
        firsts, lasts = zip(*known, strict=True)
        if key.role not in (*PAIRED_ROLES, "later", "start"):
            spans[key] = min(firsts), max(lasts)
        elif key.role in PAIRED_ROLES and known[1:] and key.stem not in reference.ignored:
            spans[key] = max(firsts), min(lasts)
    return {key: (first, last) for key, (first, last) in spans.items() if first <= last}


def compared_tensors(
    reference: Recording, other: Recording, unequal: Container[Key]
) -> list[Compared]:
    """Return the tensors that get rows. The state at the end gets them only where it is unequal."""
    spans: dict[tuple[str, TensorKind, int], tuple[int, int]] = {}
    for key, (first, last) in compared_spans(reference, other).items():
        if key.name == key.stem or key.role == "logged" or key in unequal:
            known = spans.get(key[:3], (first, last))
            spans[key[:3]] = min(first, known[0]), max(last, known[1])
    return [
        Compared(name, kind, last, rank, first)
        for (name, kind, rank), (first, last) in spans.items()
    ]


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
    """Return the tensors on the host, moved in a few large copies."""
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
    """A list that keeps its later items in a file. The file is unnamed, so no kill leaks it."""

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
