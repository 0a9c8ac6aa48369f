"""Observers that check whether equal numbers prove that the graphs are right.

`Replays` checks that each call of each layer in the graphed run replays a graph. `Risks` watches
the user's layers in the eager run for behaviour that a graph cannot replay: a short run can give
equal numbers although a layer, for example, counts its calls in Python.
"""

import inspect
import pickle
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ....core.errors import UsageError
from ....core.gaps import Gap
from ....core.wording import some_of
from ....devices.engine import Engine
from ....record.recorder import Recorder
from ....record.remarks import Remarks
from .layers import Modules, Parameters, named_modules
from .observer import Observer
from .setup import Setup
from .watches import contents, members_of

_GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)
_LIBRARIES = ("torch", "transformer_engine", "functools")
_MOST_NAMES = 3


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


def python_state(case: Setup, layers: list[Any]) -> dict[str, object]:
    """Return the plain values in the layers' attributes and in the globals of their files."""
    modules = named_modules(case, layers)
    values = dict(contents(modules)) | _outer_variables(case, modules)
    return {
        name: pickle.dumps(value) if isinstance(value, _GENERATORS) else value
        for name, value in values.items()
        if isinstance(value, (int, float, str, *_GENERATORS))
    }


def outer_tensors(case: Setup, layers: list[Any]) -> dict[str, object]:
    """Return the identity and version of each tensor that only a global or a closure holds.

    The pair changes when the tensor is replaced, and when it is changed in place.
    """
    modules = named_modules(case, layers)
    held = (value for _, m in modules for value in (*m.parameters(False), *m.buffers(False)))
    compared = {*map(id, held), *(id(value) for _, value in contents(modules))}
    return {
        name: (id(value), value._version)
        for variable in _outer_variables(case, modules).items()
        for name, value in (variable, *members_of(*variable))
        if isinstance(value, Tensor) and id(value) not in compared and not value.is_inference()
    }


def _outer_variables(case: Setup, modules: Modules) -> dict[str, Any]:
    """Return the globals of the layers' files, and what their `forward` methods close over."""
    homes = {type(m).__module__ for _, m in modules} | {getattr(case.factory, "__module__", "")}
    homes = {home for home in homes if home.partition(".")[0] not in _LIBRARIES}
    found: dict[str, Any] = {}
    for home in homes & sys.modules.keys():
        found |= {n: v for n, v in vars(sys.modules[home]).items() if not n.startswith("__")}
    for _, module in modules:
        if inspect.isroutine(module.forward) and module.forward.__module__ in homes:
            with suppress(ValueError):  # A variable of the closure has no value yet.
                found |= inspect.getclosurevars(module.forward).nonlocals
    return found


def changed_names(before: dict[str, object], after: dict[str, object]) -> list[str]:
    """Return the first few names whose values differ, as the layer writes them: `self.calls`."""
    changed = (name for name in before | after if repr(before.get(name)) != repr(after.get(name)))
    parts = (name.split(".", 2) for name in changed)
    names = dict.fromkeys(f"self.{part[2]}" if part[1:] else part[0] for part in parts)
    return list(names)[:_MOST_NAMES]


class Risks(Observer):
    """Reports a gap if a layer changes Python state or outer tensors, or draws on the host's RNG.

    It raises `UsageError` if a layer trains a tensor that the harness cannot find.
    """

    def __init__(self, case: Setup, engine: Engine, recorder: Recorder) -> None:
        self._case, self._engine, self._recorder = case, engine, recorder
        self._drawn: dict[str, None] = {}
        self._settled: dict[str, object] | None = None
        self._outer_tensors: dict[str, object] = {}
        self._leaves: set[Tensor] = set()

    def attach(self, layers: list[Any], parameters: Parameters) -> None:
        self._layers, self._parameters = layers, set(parameters.values())

    @contextmanager
    def watching(self, index: int) -> Iterator[None]:
        before = self._host_generators()
        yield
        after = self._host_generators()
        self._drawn |= dict.fromkeys(name for name in before if before[name] != after[name])

    def called(self, index: int, operands: Any, results: Sequence[Any]) -> None:
        if self._recorder.step > 2:
            return
        leaves = _trainable_leaves(results, tree_leaves(operands)) - self._parameters
        if lasting := leaves & self._leaves:  # A leaf that only one call uses is not a weight.
            raise UsageError(
                f"{self._case.layer_names[index]} trains a tensor of shape "
                f"{list(lasting.pop().shape)} that was neither its parameter nor its attribute "
                "when it was built. A graph gives it no gradient. Register it as a parameter."
            )
        self._leaves |= leaves

    def after_pass(self, action: str, chunk: int, microbatch: int) -> None:
        # Take the baseline after the first forward pass, since a warm-up also runs one-time set-up.
        if self._settled is None and action == "forward" and chunk + 1 == self._case.chunks:
            self._settled = python_state(self._case, self._layers)
            self._outer_tensors = outer_tensors(self._case, self._layers)

    def after_step(self) -> None:
        if self._recorder.step < self._case.steps:
            return
        habits = [f"draws random numbers on the host from {name}" for name in self._drawn]
        if names := changed_names(self._settled or {}, python_state(self._case, self._layers)):
            habits.append(f"changes {', '.join(names)} in Python")
        if habits:
            text = (
                f"The layer {' and '.join(habits)}, which a graph does only at capture. That "
                "changed no number in this run, but it may change some in a longer run."
            )
            self._recorder.remarks.gaps.append(Gap("python state", text))
        now = outer_tensors(self._case, self._layers)
        if names := [name for name, mark in now.items() if self._outer_tensors.get(name) != mark]:
            text = (
                f"The layer changes {some_of(names)}, which it keeps in a global or a closure, and "
                "which was not compared. Make it a buffer or an attribute of the layer."
            )
            self._recorder.remarks.gaps.append(Gap("unpaired values", text))

    def _host_generators(self) -> dict[str, object]:
        return {
            "`random`": random.getstate(),
            "numpy": pickle.dumps(numpy.random.get_state()),
            "torch": self._engine.host_random_state(),
        }


def _trainable_leaves(results: Sequence[Any], operands: Sequence[Any]) -> set[Tensor]:
    """Return the leaves that a layer's results depend on, other than through its operands."""
    given = {operand for operand in operands if isinstance(operand, Tensor)}
    seen: set[Any] = {None, *(operand.grad_fn for operand in given)}
    waiting, leaves = [result.grad_fn for result in results if result is not None], set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if type(node).__name__ == "AccumulateGrad" and node.variable.numel():
                leaves.add(node.variable)
    return leaves - given
