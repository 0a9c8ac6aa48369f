"""The memory that one capture reads, and the memory that it allocates."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .variables import address_of


class Accesses(TorchDispatchMode):
    """A dispatch mode that notes the addresses of each operation's operands and results."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.read: set[int] = set()
        """The addresses of the operands that existed before the capture."""
        self.made: set[int] = set()
        self.cached_casts: list[int] = []
        """The addresses of the weights whose cached autocast copies the capture read."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Return True, so that a compiled function inside the graph still runs compiled."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operation, and note its memory."""
        with torch._C.DisableTorchFunction():
            operands = {address_of(operand): operand for operand in tree_leaves((args, kwargs))}
            for address in operands.keys() - self.made - {0}:
                self.read.add(address)
                self.cached_casts += _cast_weight(operands[address])
        result = func(*args, **(kwargs or {}))
        with torch._C.DisableTorchFunction():
            self.made |= set(map(address_of, tree_leaves(result))) - operands.keys() - {0}
        return result


def _cast_weight(tensor: Tensor) -> list[int]:
    """Return the address of the weight of which this tensor is a cast copy, if it is one."""
    if tensor._is_view() or tensor.grad_fn is None or tensor.grad_fn.name() != "ToCopyBackward0":
        return []
    weight = getattr(tensor.grad_fn.next_functions[0][0], "variable", None)
    return [address_of(weight)] if weight is not None and weight.dtype != tensor.dtype else []
