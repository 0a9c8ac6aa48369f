"""Checking that the graphed run uses its graphs: each call of each layer must replay one."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ....record.recorder import Remarks
from .layers import Parameters
from .observer import Observer
from .setup import Setup


class Replays(Observer):
    """Counts the replays in each layer's forward, backward and weight-gradient passes.

    `total` returns how many graphs the process has replayed so far.
    """

    def __init__(self, case: Setup, total: Callable[[], int], remarks: Remarks) -> None:
        self._names, self._total, self._remarks = case.layer_names, total, remarks
        self._in_backward: Counter[int] = Counter()
        self._layer: int | None = None
        self._case, self._step = case, 1

    def attach(self, layers: list[Any], parameters: Parameters) -> None:
        self._counted = self._total()

    def called(self, index: int, operands: Any, results: Sequence[Any]) -> None:
        self._book(index, "forward", self._new_replays())
        for result in results:
            if result is not None and result.requires_grad:
                # Autograd calls this just before the layer's own backward.
                result.register_hook(partial(self._turn_to, index))

    def after_pass(self, action: str, chunk: int, microbatch: int) -> None:
        if action == "wgrad":  # With delayed weight gradients, each chunk is one layer.
            self._book(chunk, "weight gradient", self._new_replays())
        self._turn_to(None)
        for index, count in self._in_backward.items():
            self._book(index, "backward", count)
        self._in_backward.clear()

    def after_step(self) -> None:
        self._step += 1

    def _turn_to(self, index: int | None, _: object = None) -> None:
        """Credit the new replays to the layer whose backward just ended, and move to `index`."""
        count = self._new_replays()
        if self._layer is not None:
            self._in_backward[self._layer] += count
        self._layer = index

    def _new_replays(self) -> int:
        before, self._counted = self._counted, self._total()
        return self._counted - before

    def _book(self, index: int, direction: str, count: int) -> None:
        """Report the count, unless it is zero and this call was meant to run without a graph."""
        in_graphs_mode = torch.is_grad_enabled() != (self._case.evaluation == "graphed")
        if count or (in_graphs_mode and self._step > self._case.eager_steps):
            self._remarks.count_replays(f"{self._names[index]} {direction}", count)
