"""Finding a parameter that a graph computes with and an optimizer holds, but that never learns.

That happens when only a forward pass is captured. The reference shares the fault, so comparing the
runs cannot show it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ....core.origin import SourceLine
from ....record.live.graphs import Graphs
from ....record.live.places import Place
from ....record.live.tensors import gradient_in
from ..recording.optimizers import GRADIENTS
from ..recording.variables import Accesses, address_of


class Computations(Accesses):
    """Also notes the tensors that a graph computes with, as a layer does with its weight.

    Such a tensor is combined with another, into a result of another shape. Averaging a weight or
    taking its norm does not count, since neither calls for a gradient.
    """

    def __init__(self, graphs: Graphs) -> None:
        super().__init__(graphs)
        self.computed_with: dict[int, bool] = {}
        """For the address of each such tensor, whether autograd ever recorded its use."""
        self.written: set[int] = set()
        """The addresses of the tensors that an operation changes in place."""
        self.targets: set[int] = set()
        """The addresses of the tensors that one of torch's loss functions takes as its target."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one operation, and note its operands."""
        result = super().__torch_dispatch__(func, types, args, kwargs)
        with torch._C.DisableTorchFunction():
            for declared, arg in zip(func._schema.arguments, args, strict=False):
                if declared.alias_info and declared.alias_info.is_write:
                    self.written.update(map(address_of, tree_leaves(arg)))
                elif declared.name == "target":
                    self.targets.add(address_of(arg))
            operands = [arg for arg in args if address_of(arg) and arg.dim()]
            shapes = [made.shape for made in tree_leaves(result)[:1] if address_of(made)]
            for operand in (
                operands if operands[1:] and shapes and not self._graphs.is_unseen else ()
            ):
                if operand.shape not in shapes and not func._schema.is_mutable:
                    was_recorded = self.computed_with.get(address := address_of(operand), False)
                    self.computed_with[address] = was_recorded or torch.is_grad_enabled()
        return result


class Untrained:
    """Collects the parameters that replayed graphs compute with, until each gets a gradient."""

    def __init__(self) -> None:
        self._in_graphs: dict[int, tuple[Place, bool]] = {}
        self._learning: set[str] = set()
        self._of_optimizers: set[int] = set()
        self.found: dict[str, SourceLine] = {}
        """The place of the graph, by the name of each parameter that has had no gradient yet."""

    def note_run(self, place: Place, computed_with: Mapping[int, bool]) -> None:
        """Note the tensors of a graph that the script has replayed."""
        for address, was_recorded in computed_with.items():
            if was_recorded or address not in self._in_graphs:
                self._in_graphs[address] = place, was_recorded

    def note_optimizer(self, parameters: Iterable[Tensor]) -> None:
        """Note the parameters of an optimizer that is about to take a step."""
        self._of_optimizers.update(map(id, parameters))

    def note_update(self, named: Mapping[str, Tensor]) -> None:
        """Look at the gradients that an update has just used.

        A gradient of zeros counts unless autograd was off, since it can be the true gradient.
        """
        for name, parameter in named.items():
            if name in self._learning or id(parameter) not in self._of_optimizers:
                continue
            place, was_recorded = self._in_graphs.get(address_of(parameter), (None, False))
            if place is None or not parameter.requires_grad:
                continue
            gradient = gradient_in(GRADIENTS, parameter)
            if gradient is not None and (was_recorded or gradient.any()):
                self._learning.add(name)
                self.found.pop(name, None)
            else:
                self.found[name] = place.quoted()
