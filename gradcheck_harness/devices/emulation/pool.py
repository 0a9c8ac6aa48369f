"""The memory that graphs use.

A pool has blocks at fixed addresses, which are reused as soon as their last tensor dies. A graph
only points to an `Allocation` from outside any capture, and does not keep it from being freed.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..engine import POISON


class MemoryBlock:
    """A piece of pool memory at a fixed address."""

    def __init__(self, size: int) -> None:
        memory = torch.empty(size, dtype=torch.uint8)
        self.storage = memory.untyped_storage()
        self.bytes = memory.numpy()
        _BLOCKS[memory.data_ptr()] = self

    def poison(self) -> None:
        """Fill the block with bytes that read as NaN."""
        self.bytes.fill(POISON)


_BLOCKS: "weakref.WeakValueDictionary[int, MemoryBlock]" = weakref.WeakValueDictionary()


class MemoryPool:
    """The memory that one graph, or several that share it, allocates during capture."""

    def __init__(self) -> None:
        self._blocks: list[MemoryBlock] = []
        self._free: defaultdict[int, list[MemoryBlock]] = defaultdict(list)

    def place(self, tensor: Tensor) -> Tensor:
        """Return a copy of the tensor in a block, which stays in use while any view of it lives."""
        storage = tensor.untyped_storage()
        free = self._free[storage.nbytes()]
        if not free:
            self._blocks.append(MemoryBlock(storage.nbytes()))
            free.append(self._blocks[-1])
        block = free.pop()
        block.storage.copy_(storage)
        lease = block.bytes.view()  # torch keeps this array until the last view of it is gone
        weakref.finalize(lease, free.append, block)
        return _view(torch.frombuffer(lease, dtype=torch.uint8).untyped_storage(), tensor)

    def used_blocks(self) -> list[MemoryBlock]:
        """Return the blocks that some tensor uses now."""
        free = set(self.free_blocks())
        return [block for block in self._blocks if block not in free]

    def free_blocks(self) -> list[MemoryBlock]:
        """Return the blocks that no tensor uses now."""
        return [block for blocks in self._free.values() for block in blocks]


def in_pool(tensor: Tensor) -> bool:
    """Return whether the tensor's memory belongs to a graph's pool."""
    return tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() in _BLOCKS


def address(tensor: Tensor, stride: Sequence[int] | None = None) -> Tensor:
    """Return a tensor over the same memory that, like a raw pointer, does not keep it allocated."""
    storage = tensor.untyped_storage()
    if block := _BLOCKS.get(storage.data_ptr()):
        storage = block.storage
    elif storage.nbytes():
        storage = allocation_of(storage).alias()
    return _view(storage, tensor, stride)


def _view(
    storage: torch.UntypedStorage, like: Tensor, stride: Sequence[int] | None = None
) -> Tensor:
    empty = torch.empty(0, dtype=like.dtype)
    view = empty.set_(storage, like.storage_offset(), like.shape, stride or like.stride())
    torch._C._set_conj(view, like.is_conj())
    torch._C._set_neg(view, like.is_neg())
    return view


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
