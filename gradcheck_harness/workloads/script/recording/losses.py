"""The loss of each step, which the report plots. It is recorded only to explain a failure."""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor

from ....record.live.graphs import Capture, Graphs, Onlooker
from ....record.live.link import Link
from .backwards import Backward
from .boundaries import StepBoundaries


class Losses(Onlooker):
    """Records the mean of the scalars from which a step's backward passes start."""

    def __init__(self, link: Link, graphs: Graphs, steps: StepBoundaries) -> None:
        self._link, self._graphs, self._steps = link, graphs, steps
        self._losses = defaultdict[int, list[Tensor]](list)

    def backward_starts(self, backward: Backward) -> None:
        """Copy the pass's loss, now or at each replay."""
        loss = backward.outputs[0] if len(backward.outputs) == 1 else None
        if type(loss) is not Tensor or loss.numel() != 1 or self._graphs.in_callables:
            return
        if not backward.create_graph and not torch._C._are_functorch_transforms_active():
            with self._graphs.unseen():
                self._graphs.now_or_at_replay(partial(self._keep, loss.detach().clone()))

    def _keep(self, loss: Tensor) -> None:
        self._losses[self._steps.upcoming].append(loss.clone())

    def captured(self, capture: Capture) -> None:
        if capture.maker == "hand":
            self._losses.pop(self._steps.upcoming, None)  # They came from the capture's warm-up.

    def finishing(self) -> None:
        value = torch._C.TensorBase.item  # The recorder takes a call of `Tensor.item` for logging.
        self._link.remarks.losses = {
            step: sum(value(loss).real for loss in losses) / len(losses)
            for step, losses in self._losses.items()
        }
