"""Naming the freed tensor that an emulated graph uses, and the lines that used and freed it."""

import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ....devices.emulation.pool import Allocation
from ....devices.emulation.recording import Witness
from ....devices.engine import StrayWrite
from ....record.live.graphs import Capture, Graphs, Onlooker
from ....record.live.link import Link
from ....record.live.places import Place, here
from .models import Models, own_tensors
from .variables import address_of, tensors_in_scope


@dataclass
class _Borrowed:
    """A tensor that a graph uses but does not own."""

    name: str
    used_at: Place
    freed_at: Place = field(default_factory=Place)

    def note_death(self) -> None:
        self.freed_at = here()


class FreedTensors(Onlooker, Witness):
    """Remembers the names of the tensors that graphs use, in case one of them is freed."""

    def __init__(self, link: Link, graphs: Graphs, models: Models) -> None:
        self._link, self._graphs, self._models = link, graphs, models
        self._names: dict[int, str] = {}
        self._registered: set[int] = set()
        self._borrowed: weakref.WeakKeyDictionary[Allocation, _Borrowed] = (
            weakref.WeakKeyDictionary()
        )

    def capturing(self, capture: Capture) -> None:
        with torch._C.DisableTorchFunction():
            of_modules = {
                address_of(tensor): f"{type(module).__name__}.{name}"
                for module in self._models.alive()
                for name, tensor in own_tensors(module)
            }
            in_scope = reversed(tensors_in_scope().items())
            self._names = of_modules | {held.address: label.text for label, held in in_scope}
        self._registered = set(of_modules)

    def is_watching(self) -> bool:
        return not self._graphs.is_unseen

    def is_on_device(self, tensor: Tensor) -> bool:
        return address_of(tensor) in self._registered

    def borrowed(self, allocation: Allocation, tensor: Tensor) -> None:
        if allocation not in self._borrowed:
            name = self._names.get(address_of(tensor))
            text = f"`{name}`" if name else f"a tensor of shape {list(tensor.shape)}"
            found = self._borrowed[allocation] = _Borrowed(text, here())
            weakref.finalize(tensor, found.note_death).atexit = False

    def used_after_free(self, allocation: Allocation) -> None:
        """Report the first use of freed memory, with the tensor's name and lines if known."""
        if not self._link.remarks.stray_write and (found := self._borrowed.get(allocation)):
            places = {"place": str(found.freed_at), "used_at": str(found.used_at)}
            self._link.remarks.stray_write = StrayWrite(None, tensor=found.name, **places)
        self._link.remarks.stray_write = self._link.remarks.stray_write or StrayWrite()
