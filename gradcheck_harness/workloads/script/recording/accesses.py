"""The memory that one capture reads and makes."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .variables import address_of


class Accesses(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.read: set[int] = set()
        """What was there before the capture."""
        self.made: set[int] = set()
        self.cached_casts: list[int] = []
        """The weights, by address, of which it read a cast that autocast had made earlier."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or a compiled function inside the graph would run uncompiled

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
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
    if tensor._is_view() or tensor.grad_fn is None or tensor.grad_fn.name() != "ToCopyBackward0":
        return []
    weight = getattr(tensor.grad_fn.next_functions[0][0], "variable", None)
    return [address_of(weight)] if weight is not None and weight.dtype != tensor.dtype else []
