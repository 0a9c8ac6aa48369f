"""What each backward pass adds to a gradient, before the ranks average it.

This is recorded only to explain a failure.
"""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ....core.limits import MEASURED_BYTES
from ....record.live.graphs import Capture, Graphs, Onlooker
from ....record.live.link import Link
from .boundaries import StepBoundaries


class Shares(Onlooker):
    """Records each backward pass's contribution to each gradient, within a memory limit."""

    def __init__(self, link: Link, graphs: Graphs, steps: StepBoundaries) -> None:
        self._link, self._graphs, self._steps = link, graphs, steps
        self._hooked = WeakIdKeyDictionary()
        self._shares: defaultdict[int, list[Tensor]] = defaultdict(list)
        self._room = self._room_in_graphs = MEASURED_BYTES // 2

    def new_parameters(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter.requires_grad and parameter not in self._hooked:
                self._hooked[parameter] = parameter.register_hook(
                    partial(self._arrive, id(parameter))
                )

    def _arrive(self, parameter: int, gradient: Tensor | None) -> None:
        plain = type(gradient) is Tensor and gradient.layout == torch.strided
        if gradient is None or not plain or self._graphs.in_callables:
            return
        if self._graphs.current:
            self._room_in_graphs -= gradient.nbytes
            if self._room_in_graphs < 0:
                return
            gradient = gradient.detach().clone()
        self._graphs.now_or_at_replay(partial(self._keep, parameter, gradient))

    def _keep(self, parameter: int, gradient: Tensor) -> None:
        if self._steps.upcoming in self._link.order.request.about:
            self._room -= gradient.nbytes
            if self._room >= 0:
                self._shares[parameter].append(gradient.detach().flatten().clone())

    def captured(self, capture: Capture) -> None:
        if capture.maker == "hand":
            self._shares.clear()  # They came from the capture's warm-up.

    def optimized(self, named: dict[str, Tensor]) -> None:
        recorder = self._link.recorder
        for name, parameter in named.items():
            if (shares := self._shares.pop(id(parameter), None)) and recorder.asked:
                recorder.add(name, "param_grad", torch.stack(shares), "shares")
