"""Looking for the usual mistakes, in a repeat of a graphed run that has failed.

In each of them, a graph fixed something at capture, and the script has changed it since. Around the
step that went wrong, the script is traced line by line to find the line that made the change.
"""

import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from ....core.failure import Mistake
from ....record.live.graphs import Capture, Graphs, Onlooker, Samples
from ....record.live.link import Link
from ....record.live.places import Place, here
from ....record.live.tensors import has_values, local
from ....record.remarks import Suspicion
from .boundaries import StepBoundaries
from .tracing import LineTracer
from .variables import Accesses, Held, Label, address_of, tensors_in_scope, version_of

_TRACED_STEPS = 3


@dataclass
class _Fixed:
    """What one graph fixed at its capture."""

    accesses: Accesses
    optimizers: list[Optimizer] = field(default_factory=list)
    hyperparameters: dict[Label, object] = field(default_factory=dict)
    gradients: dict[Label, int] = field(default_factory=dict)


class Mistakes(Onlooker):
    """Compares what each graph fixed at capture with what the script holds at each replay."""

    def __init__(self, link: Link, graphs: Graphs, steps: StepBoundaries) -> None:
        self._link, self._steps, self._accesses = link, steps, partial(Accesses, graphs)
        self._graphs: dict[Capture, _Fixed] = {}
        self._mode = ExitStack()
        self._graphed_weights: set[int] = set()
        self._sample_checks: list[tuple[torch.nn.Module, Any]] = []
        self._buffers: list[tuple[torch.nn.Module, str, torch.Tensor]] = []
        self._used: dict[Label, Held] = {}
        """The tensor that each expression referred to when a graph read its memory."""
        self._first_weights: dict[Label, int] = {}
        self._loop_variables: set[Label] = set()
        self._versions: dict[Label, int] = {}
        self._replayed: set[Capture] = set()
        self._found: set[Mistake] = set()
        self._values: dict[Label, object] = {}
        self._changed_at: dict[Label, Place] = {}
        self._cleared_at: dict[Label, Place] = {}
        self._left_at: dict[tuple[Label, object], Place] = {}
        """For an expression and a value that it once had: the line that changed that value."""
        self._tracer = LineTracer(self._look)

    def making_callables(self, samples: Samples) -> None:
        # TE's kernels read these weights without passing through a dispatch mode.
        self._graphed_weights = {address_of(p) for m, _ in samples for p in m.parameters()}
        self._sample_checks = [
            (module, partial(self._check_sample, _need_gradients(args), here()))
            for module, args in samples
        ]
        self._buffers = [
            (module, name, local(buffer).clone())
            for module, _ in samples
            for name, buffer in module.named_buffers()
            if has_values(buffer)
        ]

    def made_callables(self) -> None:
        while self._buffers:
            owner, name, before = self._buffers.pop()
            if not torch.equal(local(owner.get_buffer(name)), before):
                self._link.remarks.advanced_buffers.add(name.rpartition(".")[2])
                self._suspect("advanced buffer", type(owner).__name__, here())
        while self._sample_checks:  # Only now, since a capture refuses a module with hooks.
            module, check = self._sample_checks.pop()
            module.register_forward_pre_hook(check)

    def _check_sample(self, needed: list[bool], place: Place, module: object, args: Any) -> None:
        for number, (then, now) in enumerate(zip(needed, _need_gradients(args), strict=False), 1):
            if now and not then:
                subject = f"argument {number} of {type(module).__name__}"
                self._suspect("sample without gradient", subject, place)

    def capturing(self, capture: Capture) -> None:
        fixed = self._graphs[capture] = _Fixed(self._accesses())
        fixed.accesses.read |= self._graphed_weights if capture.maker == "callables" else set()
        self._mode.enter_context(fixed.accesses)

    def closing(self, capture: Capture) -> None:
        self._mode.close()

    def captured(self, capture: Capture) -> None:
        fixed, now = self._graphs[capture], self._look()
        touched = fixed.accesses.read | fixed.accesses.made
        fixed.gradients = {
            label: held.address
            for label, held in now.items()
            if held.role == "gradient" and held.address in touched and capture.maker == "hand"
        }
        self._trace_if_due()

    def optimizing(self, optimizer: Optimizer, capture: Capture | None) -> None:
        if capture:
            self._graphs[capture].optimizers.append(optimizer)
            self._graphs[capture].hyperparameters |= _hyperparameters([optimizer])
            return
        now = self._look() if self._replayed else {}
        for replayed in self._replayed:
            self._check_gradients(self._graphs[replayed].gradients, now)
        self._replayed.clear()

    def optimized(self, named: dict[str, torch.Tensor]) -> None:
        self._trace_if_due()

    def replaying(self, capture: Capture) -> None:
        fixed, now = self._graphs[capture], self._look()
        accesses = fixed.accesses
        self._replayed.add(capture)
        for label, held in self._used.items():
            if held.address in accesses.read and label in now:
                self._check_binding(label, held, now[label])
        self._check_gradients({k: a for k, a in fixed.gradients.items() if a in accesses.read}, now)
        for label, value in _hyperparameters(fixed.optimizers).items():
            if value != fixed.hyperparameters.get(label, value):
                self._suspect("frozen hyperparameter", label.text, self._changed_at.get(label))
        in_backward = torch._C._current_graph_task_id() != -1
        for label, held in now.items():
            if held.role == "weight" and held.address in accesses.cached_casts:
                self._suspect("autocast cache", label.text, capture.place)
            if in_backward and held.role == "gradient" and held.address in accesses.made:
                self._suspect("aliased gradient", label.text, self._cleared_at.get(label))

    def _check_binding(self, label: Label, then: Held, now: Held) -> None:
        old = then.tensor() if then.tensor else None
        # Rebinding a name is harmless if the script still fills the old tensor under another name.
        version = -1 if old is None else version_of(old)
        idle, self._versions[label] = version in (-1, self._versions[label]), version
        if now.address != then.address and now.shape == then.shape:
            if then.role == "weight":
                self._suspect("rebound weights", label.text, self._changed_at.get(label))
            elif idle:
                self._suspect("rebound input", label.text, self._changed_at.get(label))

    def _check_gradients(self, written: dict[Label, int], now: dict[Label, Held]) -> None:
        for label, address in written.items():
            if label in now and now[label].address != address:
                self._suspect("dropped gradient", label.text, self._left_at.get((label, address)))

    def _suspect(self, mistake: Mistake, subject: str, place: Place | None) -> None:
        place = place or Place()
        found = Suspicion(mistake, self._steps.upcoming, subject, str(place), place.source)
        if mistake not in self._found:
            self._found.add(mistake)
            self._link.remarks.suspicions.append(found)

    def _look(self, frame: FrameType | None = None) -> dict[Label, Held]:
        """Return the script's tensors, and blame any change on the line that ran last."""
        now = self._without_loop_variables(tensors_in_scope(frame or self._main_frame()))
        graphs = self._graphs.values()
        values: dict[Label, object] = {label: held.address for label, held in now.items()}
        values |= _hyperparameters([o for fixed in graphs for o in fixed.optimizers])
        line = self._tracer.line
        for label, value in values.items():
            if self._values.get(label, value) != value:
                self._changed_at[label] = self._left_at[label, self._values[label]] = line
                if not value:
                    self._cleared_at[label] = line
        self._values |= values
        read = set[int]().union(*(fixed.accesses.read for fixed in graphs))
        read -= set[int]().union(*(fixed.accesses.made for fixed in graphs))
        for label, held in now.items():
            if held.address in read and label not in self._used and held.tensor:
                self._used[label] = held
                tensor = held.tensor()
                self._versions[label] = -1 if tensor is None else version_of(tensor)
        return now

    def _without_loop_variables(self, found: dict[Label, Held]) -> dict[Label, Held]:
        """Leave out each variable that has moved from one of the script's parameters to another."""
        weights = {
            label: id(held.tensor())
            for label, held in found.items()
            if held.role == "weight" and held.tensor
        }
        in_use = set(weights.values())
        for label, weight in weights.items():
            first = self._first_weights.setdefault(label, weight)
            if label.text.isidentifier() and first != weight and first in in_use:
                self._loop_variables |= {label, label._replace(text=f"{label.text}.grad")}
        return {label: held for label, held in found.items() if label not in self._loop_variables}

    def _main_frame(self) -> FrameType | None:
        """Return the main thread's frame, since a GPU's backward thread has none of the script's.

        Do not keep the result in a variable. That would make a reference cycle of frames, which
        keeps the script's tensors alive and so hides aliased gradients.
        """
        return sys._current_frames().get(threading.main_thread().ident or 0)

    def _trace_if_due(self) -> None:
        soon = range(self._steps.upcoming, self._steps.upcoming + _TRACED_STEPS + 1)
        due = self._graphs and any(step in self._link.order.request.about for step in soon)
        if due:
            self._tracer.start()


def _need_gradients(args: Any) -> list[bool]:
    return [getattr(leaf, "requires_grad", False) for leaf in tree_leaves(args)]


def _hyperparameters(optimizers: list[Optimizer]) -> dict[Label, object]:
    """Return the optimizers' settings. For a tensor, return its address, as a graph rereads it."""
    return {
        Label(id(optimizer), f"param_groups[{index}][{name!r}]"): address_of(value) or repr(value)
        for optimizer in optimizers
        for index, group in enumerate(optimizer.param_groups)
        for name, value in group.items()
        if name in optimizer.defaults
    }
