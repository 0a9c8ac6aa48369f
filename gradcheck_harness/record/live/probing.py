"""The probes inside someone else's program."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import Module

from ..probes.events import Probing
from ..probes.log import ProbedGraph
from ..probes.probes import COMPILED_CODE, Probes
from .graphs import Capture, Graphs, Onlooker, Samples
from .imports import after_import
from .link import Link

Names = Callable[[], tuple[Iterable[tuple[str, Module]], Mapping[str, Tensor]]]
"""Returns the program's modules and its parameters, each with its name."""


class ProgramProbes(Onlooker):
    """Tells the probes of the program's graphs, and hands their log to the worker."""

    def __init__(
        self,
        link: Link,
        graphs: Graphs,
        probing: Probing,
        current_step: Callable[[], int],
        names: Names,
    ) -> None:
        self._link, self._graphs, self._names = link, graphs, names
        self._steps, self._current_step = probing.steps, current_step
        self._probes = Probes(probing, link.order.emulated, current_step, graphs.unseen)
        self._probed: dict[Capture, ProbedGraph] = {}
        self._covers_operations = False
        after_import(COMPILED_CODE, lambda _: self._probes.cover_compiled_code())
        self.between_passes()

    def between_passes(self) -> None:
        """Start probing operations if the logged steps are near, since that slows every operation.

        Dispatch modes form a stack, so this waits for a moment at which the program has none.
        """
        step = self._current_step()
        if step >= self._steps.start - 1 and not self._covers_operations:
            is_busy = torch._C._len_torch_dispatch_stack() or torch._C._current_autograd_node()
            if not is_busy:
                self._covers_operations = True
                self._probes.cover_operations()

    def cover_optimizers(self) -> None:
        """Start probing the steps of optimizers as a whole."""
        self._probes.cover_optimizers()

    def making_callables(self, samples: Samples) -> None:
        self._probes.log.pauses += 1  # Only the graphed run has this warm-up.

    def made_callables(self) -> None:
        self._probes.log.pauses -= 1

    def capturing(self, capture: Capture) -> None:
        if not self._link.order.run.graphs:  # The graph will never be replayed.
            self._probes.log.pauses += 1
            return
        self._probes.log.pauses -= self._graphs.in_callables
        self._probes.begin_capture(capture.actions.append, capture.maker == "callables")

    def closing(self, capture: Capture) -> None:
        if not self._link.order.run.graphs:
            self._probes.log.pauses -= 1
            return
        self._probed[capture] = self._probes.end_capture()
        self._probes.log.pauses += self._graphs.in_callables

    def replayed(self, capture: Capture) -> None:
        self._probes.replayed(self._probed[capture])

    def optimized(self, named: dict[str, Tensor]) -> None:
        if self._link.recorder.step in self._steps:
            self._probes.name(*self._names())
        self.between_passes()

    def finishing(self) -> None:
        self._probes.name(*self._names())
        self._link.remarks.trace = self._probes.trace(self._link.order.two_commands)
