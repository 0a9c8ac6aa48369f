"""Detecting a learning-rate scheduler whose changes a captured optimizer step will never see."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ....core.gaps import Gap
from ....core.patches import patch
from ....record.live.compiler import skipped
from ....record.live.graphs import Capture, Graphs, Onlooker, Use
from ....record.live.link import Link
from ....record.live.places import here


@dataclass
class _Rate:
    """What is known of one optimizer's learning rate."""

    scheduler: str = ""
    frozen: dict[tuple[float, ...], Use] = field(default_factory=dict)
    """The graph that has captured each set of rates as plain numbers."""


class Schedules(Onlooker):
    """Reports a gap if a scheduler controls a learning rate that a graph has frozen.

    The runs agree until the schedule first changes the rate, which may be long after the check
    ends.
    """

    def __init__(self, link: Link, graphs: Graphs) -> None:
        self._link, self._graphs = link, graphs
        self._rates: list[_Rate] = []
        self._by_optimizer: weakref.WeakKeyDictionary[Optimizer, _Rate] = (
            weakref.WeakKeyDictionary()
        )
        patch("schedulers", {"__init__": self._noting, "step": self._noting_captured_step})

    def _noting_captured_step(self, step: Callable[..., None]) -> Callable[..., None]:
        def note(*args: Any, **kwargs: Any) -> None:
            if self._graphs.current:
                self._link.remarks.captured_scheduler = here().quoted()
            step(*args, **kwargs)

        return wraps(step)(skipped(note))

    def _noting(self, build: Callable[..., None]) -> Callable[..., None]:
        @wraps(build)
        def note(scheduler: Any, *args: Any, **kwargs: Any) -> None:
            build(scheduler, *args, **kwargs)
            self._rate_of(scheduler.optimizer).scheduler = f"{type(scheduler).__name__} at {here()}"

        return note

    def scheduler_of(self, optimizer: Optimizer) -> str:
        """Return the class and the place of an optimizer's scheduler, if it has one."""
        return self._rate_of(optimizer).scheduler

    def _rate_of(self, optimizer: Any) -> _Rate:
        inner = vars(optimizer).get("optimizer", optimizer)  # as Accelerate wraps one
        if inner not in self._by_optimizer:
            self._rates.append(self._by_optimizer.setdefault(inner, _Rate()))
        return self._by_optimizer[inner]

    def optimizing(self, optimizer: Optimizer, capture: Capture | None) -> None:
        rates: list[Any] = [group.get("lr") for group in optimizer.param_groups if capture]
        # A graph rereads a rate that is a tensor on its device, but freezes one on the host.
        frozen = tuple(float(rate) for rate in rates if self._is_taken_by_value(rate))
        if capture and frozen:
            self._rate_of(optimizer).frozen[frozen] = capture.use

    def _is_taken_by_value(self, rate: Any) -> bool:
        if isinstance(rate, Tensor):
            return rate.is_cpu and not self._link.order.emulated
        return isinstance(rate, int | float)

    def finishing(self) -> None:
        for rate in self._rates:
            # A script that captures again with another rate has dealt with the schedule.
            if rate.scheduler and len(rate.frozen) == 1:
                [use] = rate.frozen.values()
                text = (
                    f"The scheduler {rate.scheduler} is attached to a learning rate that the graph "
                    f"captured at {use.site} has frozen. The runs agree only until the schedule "
                    "changes it. Make the rate a tensor on the device: `lr=torch.tensor(...)`."
                )
                self._link.remarks.gaps.append(Gap("frozen schedule", text))
