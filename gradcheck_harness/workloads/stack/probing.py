"""The probes of a stack, which trains in the worker."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from ...devices.emulation.streams import launch
from ...devices.engine import Engine
from ...record.digest import prepare_for_capture
from ...record.probes.events import Probing
from ...record.probes.log import ProbedGraph
from ...record.probes.probes import COMPILED_CODE, Probes
from ...record.recorder import Recorder
from .training.layers import Parameters, named_modules
from .training.observer import Observer
from .training.setup import Setup

_Actions = list[Callable[[], None]]


class StackProbes(Observer):
    """Tells the probes of the stack's graphs and steps, and hands their log to the recorder."""

    def __init__(self, case: Setup, engine: Engine, recorder: Recorder, probing: Probing) -> None:
        self._case, self._engine, self._recorder, self._probing = case, engine, recorder, probing
        self._is_training = False
        self._actions: _Actions = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Probe the training that runs inside this block."""
        device, graph_class = self._engine.device, self._engine.graph_class
        prepare_for_capture(torch.empty(0, device=device).device)  # With the index of a GPU.
        self._probes = probes = Probes(self._probing, device.type == "cpu", self._current_step)
        watchers = {"capture_begin": self._begin, "capture_end": self._end, "replay": self._replay}
        with closing(probes), ExitStack() as patches:
            for name, watcher in watchers.items():
                method = _method(watcher, getattr(graph_class, name))
                patches.enter_context(mock.patch.object(graph_class, name, method))
            if COMPILED_CODE in sys.modules:
                probes.cover_compiled_code()
            probes.cover_operations()
            yield
            probes.name(named_modules(self._case, self._layers), self._parameters)
            self._recorder.remarks.trace = probes.trace()

    def attach(self, layers: list[Any], parameters: Parameters) -> None:
        self._layers, self._parameters, self._is_training = layers, parameters, True

    def capturing(self, under_way: bool) -> None:
        self._is_training = not under_way

    def _current_step(self) -> int:
        """Return the step, or 0 during a warm-up, which only the graphed run has."""
        return self._recorder.step if self._is_training else 0

    def _begin(self, graph: Any, begin: Callable[[], None]) -> None:
        begin()
        self._actions = []
        self._probes.begin_capture(self._actions.append, is_of_a_callable=True)

    def _end(self, graph: Any, end: Callable[[], None]) -> None:
        graph.gradcheck_probes = self._probes.end_capture(), self._actions
        end()

    def _replay(self, graph: Any, replay: Callable[[], None]) -> None:
        replay()
        launch(partial(self._log_replay, *graph.gradcheck_probes))  # An emulated stream may lag.

    def _log_replay(self, graph: ProbedGraph, actions: _Actions) -> None:
        self._probes.replayed(graph)
        for action in actions:
            action()


def _method(watcher: Callable[..., None], real: Callable[..., None]) -> Callable[..., None]:
    return lambda graph, *args, **kwargs: watcher(graph, partial(real, graph, *args, **kwargs))
