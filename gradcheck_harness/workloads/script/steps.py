"""Recording each optimizer call, and gathering the calls into steps.

A step ends when a parameter is about to be updated again, so optimizers that take turns share one.
"""

import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo as _uncompiled
from torch.optim import Optimizer

from ...cases.limits import WARM_UP_STEPS
from ...failure import TensorKind
from ...judge.recorder import Key, Role, dense
from ...judge.snapshot import Snapshot
from . import repeatable
from .graphs import Graphs, Onlooker
from .link import Link
from .messages import Stepping
from .names import Namer

Named = dict[str, Tensor]
_GRADIENTS = ("grad", "decoupled_grad", "main_grad")  # the last two are TE's and Megatron's


class Steps:
    def __init__(self, link: Link, graphs: Graphs, onlookers: list[Onlooker]) -> None:
        self._link, self._graphs, self._onlookers = link, graphs, onlookers
        self.reset()
        with_hooks, add_group = Optimizer.profile_hook_step, Optimizer.add_param_group
        scaler_step = torch.amp.GradScaler.step

        def recorded(step: Callable[..., Any]) -> Callable[..., Any]:
            return wraps(step)(_unbound(partial(self._call, with_hooks(step))))

        def add_param_group(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
            if not optimizer.param_groups:
                self._built_since_last_call.add(optimizer)
            add_group(optimizer, param_group)
            for onlooker in onlookers:
                onlooker.new_parameters(optimizer.param_groups[-1]["params"])

        replacements = {
            (Optimizer, "profile_hook_step"): staticmethod(recorded),
            (Optimizer, "add_param_group"): add_param_group,
            (torch.amp.GradScaler, "step"): _unbound(partial(self._scaled_call, scaler_step)),
        }
        for (owner, name), replacement in replacements.items():
            setattr(owner, name, replacement)

    def reset(self) -> None:
        self.namer = Namer(self._link)
        self._built_since_last_call: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._updated: set[str] = set()
        self._to_skip = self._link.order.undone_steps
        self._calls, self._in_call, self._scaled = 0, False, False

    @property
    def upcoming(self) -> int:
        """The step that a forward and backward now most likely belong to."""
        return self._link.recorder.step + bool(self._updated) - self._to_skip

    def finish(self) -> None:
        if self._updated and not self._to_skip:
            self._link.recorder.end_step()
        self._finish(at_limit=False)

    def _call(
        self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if self._in_call or self._link.finished:  # an optimizer inside another
            return step(optimizer, *args, **kwargs)
        call = self._begin(optimizer)
        # The gradients of a closure, as Lightning passes one, exist only once it has run.
        if args and callable(args[0]):
            args = (call.after(args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs["closure"] = call.after(kwargs["closure"])
        self._in_call = True
        try:
            result = step(optimizer, *args, **kwargs)
        finally:
            self._in_call = False
        self._end(call)
        return result

    def _scaled_call(
        self, step: Callable[..., Any], scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        calls, self._scaled = self._calls, scaler.is_enabled()
        try:
            result = step(scaler, optimizer, *args, **kwargs)
            if self._calls == calls and self._scaled:  # skipped, which the other run must do too
                self._call(lambda _: None, optimizer)
            return result
        finally:
            self._scaled = False

    @_uncompiled
    def _begin(self, optimizer: Optimizer) -> "_Call":
        if not self._link.is_rank:
            self._link.become_rank()
            if self._link.order.request.question == "shares":
                self._link.remarks.unseeded += repeatable.unseeded_lines()
        self._calls += 1
        capture = self._graphs.current
        for onlooker in self._onlookers:
            onlooker.optimizing(optimizer, capture)
        named = self.namer.parameters_of(optimizer)
        self._link.remarks.optimizer_settings |= {
            name: str(value)
            for name, value in optimizer.defaults.items()
            if isinstance(value, int | float | str | tuple | None)
        }
        if optimizer in self._built_since_last_call and self._updated:
            self._updated |= set(named)  # a new training, whose first step is its own
        self._built_since_last_call.clear()
        self._graphs.now_or_at_replay(partial(self._open_step, named))
        call = _Call(named, partial(self._take, named), "scaled" if self._scaled else "value")
        if self._link.recorder.step <= (WARM_UP_STEPS if self._link.order.two_commands else 1):
            call.snapshots["start"] = self._take(named, "weight", "start")
        call.take_gradients()
        return call

    @_uncompiled
    def _end(self, call: "_Call") -> None:
        call.snapshots["weights"] = self._take(call.named, "weight", "value")
        if not self._graphs.current:
            return self._record(call.named, list(call.snapshots.values()))
        addresses = [local(parameter).data_ptr() for parameter in call.named.values()]

        def after_replay() -> None:
            taken = {name: s.after_replay(self._link.keeps) for name, s in call.snapshots.items()}
            if addresses != [local(parameter).data_ptr() for parameter in call.named.values()]:
                # The graph trains memory that is no longer the model's.
                taken["weights"] = self._take(call.named, "weight", "value")
            self._record(call.named, list(taken.values()))

        return self._graphs.now_or_at_replay(after_replay)

    def _open_step(self, named: Named) -> None:
        recorder = self._link.recorder
        if self._link.finished:
            return
        if not self._updated.isdisjoint(named):
            self._updated.clear()
            if self._to_skip:
                self._to_skip -= 1
            else:
                recorder.end_step()
        if recorder.step > self._link.order.request.last_step:
            self._finish(at_limit=True)
            raise SystemExit(0)
        if not self._updated:
            self._link.send(Stepping(recorder.step))
        self._updated |= set(named)

    def _record(self, named: Named, snapshots: list[Snapshot]) -> None:
        recorder, remarks, graphs = self._link.recorder, self._link.remarks, self._graphs
        if self._to_skip or self._link.finished:
            return
        for snapshot in snapshots:
            recorder.add_snapshot(snapshot)
        remarks.random_states[recorder.step - 1 :] = [repeatable.random_state_digest()]
        remarks.first_capture = remarks.first_capture or recorder.step * graphs.any_captured
        if graphs.new_replays and recorder.step not in remarks.replaying_steps[-1:]:
            remarks.replaying_steps.append(recorder.step)
        remarks.replays += graphs.new_replays
        graphs.new_replays.clear()
        for onlooker in self._onlookers:
            onlooker.optimized(named)

    def _take(self, named: Named, kind: TensorKind, role: Role) -> Snapshot:
        rank, in_graph = self._link.recorder.rank, self._graphs.current is not None
        tensors = {
            Key(name, kind, rank, role): local(p)
            if kind == "weight"
            else gradient_in(_GRADIENTS, p)
            for name, p in named.items()
        }
        return Snapshot.take(tensors, partial(self._link.keeps, any_step=in_graph), in_graph)

    def _finish(self, at_limit: bool) -> None:
        remarks = self._link.remarks
        idle = [label for label, never in self._graphs.never_replayed.items() if never]
        remarks.notes += [f"The {label} were never replayed." for label in idle]
        self._link.finish(at_limit)


class _Call:
    """One call of an optimizer's `step`."""

    def __init__(
        self, named: Named, take: Callable[[TensorKind, Role], Snapshot], role: Role
    ) -> None:
        self.named, self._take, self._role = named, take, role
        self.snapshots: dict[str, Snapshot] = {}

    @_uncompiled
    def take_gradients(self) -> None:
        self.snapshots["gradients"] = self._take("param_grad", self._role)

    def after(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        def then_take_gradients() -> Any:
            loss = closure()
            self.take_gradients()
            return loss

        return then_take_gradients


def _unbound(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return it as a plain function, which a class turns into a method."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def gradient_in(attributes: tuple[str, ...], parameter: Tensor) -> Tensor | None:
    for name in attributes:
        if (gradient := getattr(parameter, name, None)) is not None:
            return local(gradient)
    return None


def local(tensor: Any) -> Tensor:
    """Return this rank's values as a plain tensor."""
    tensor = getattr(tensor, "_local_tensor", tensor).detach()  # of a DTensor
    if type(tensor) is not Tensor and "dequantize" in vars(type(tensor)):
        tensor = tensor.dequantize()
    plain: Tensor = tensor if tensor.layout == torch.strided else dense(tensor)
    return plain
