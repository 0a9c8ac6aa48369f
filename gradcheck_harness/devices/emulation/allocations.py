"""Memory from outside any capture. A graph points to it, and does not keep it from being freed."""

import ctypes
import weakref

import torch


class Allocation:
    """Keeps a storage's bytes valid, and tells when a GPU would have freed them."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self._pointer = storage, storage.data_ptr()

    @property
    def moved(self) -> bool:
        """Whether the storage now has other memory, as after a resize."""
        return self._storage.data_ptr() != self._pointer

    @property
    def freed(self) -> bool:
        """Whether the storage has moved, or has no user left but this object."""
        return self.moved or torch._C._storage_Use_Count(self._storage._cdata) == 1

    def alias(self) -> torch.UntypedStorage:
        """Return a storage over the same bytes that does not count as one of their users."""
        memory = (ctypes.c_char * self._storage.nbytes()).from_address(self._pointer)
        vars(memory)["allocation"] = self
        return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


_BY_POINTER: "weakref.WeakValueDictionary[int, Allocation]" = weakref.WeakValueDictionary()


def allocation_of(storage: torch.UntypedStorage) -> Allocation:
    """Return the allocation behind a storage or behind an alias."""
    found = _BY_POINTER.get(storage.data_ptr())
    if found is None or found.moved:
        found = _BY_POINTER[storage.data_ptr()] = Allocation(storage)
    return found
