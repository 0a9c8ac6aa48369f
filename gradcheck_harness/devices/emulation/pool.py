"""A graph memory pool: blocks at fixed addresses, reused as soon as their last tensor dies."""

import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ..engine import POISON
from .allocations import allocation_of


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
