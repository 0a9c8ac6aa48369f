"""Recording each call of a `torch.optim` optimizer: its gradients, its weights and its state."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from ....core.patches import patch
from ....record.live.compiler import skipped, uncompiled
from ....record.live.graphs import Graphs
from ....record.live.link import Link
from ....record.live.places import Place, here
from ....record.live.tensors import Named, gradient_in, state_of
from ....record.recorder import Key, Role
from . import repeatable
from .boundaries import StepBoundaries
from .models import Models
from .names import Namer
from .samples import Sample, Sampler
from .settings import settings_of

GRADIENTS = ("grad", "decoupled_grad", "main_grad")  # the last two are TE's and Megatron's


class Optimizers:
    """Records the steps of all optimizers, by patching their base class."""

    def __init__(
        self, link: Link, graphs: Graphs, models: Models, sampler: Sampler, steps: StepBoundaries
    ) -> None:
        self._link, self._graphs, self._models = link, graphs, models
        self._sampler, self._steps = sampler, steps
        self._alive = weakref.WeakKeyDictionary[Optimizer, Place]()
        """Each optimizer, with the line that built it."""
        self.any_built = False
        self.reset()
        patch(
            "optimizer steps",
            {"profile_hook_step": self._recording_steps, "add_param_group": self._noting_groups},
        )
        patch("scaled steps", partial(_method, self._scaled_call))

    def _recording_steps(self, with_hooks: Callable[..., Any]) -> object:
        """Extend the decorator that torch applies to the `step` of each optimizer class."""
        return staticmethod(lambda step: wraps(step)(_method(self._call, with_hooks(step))))

    def _noting_groups(self, add_group: Callable[..., None]) -> Callable[..., None]:
        def add_param_group(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
            if not optimizer.param_groups:
                self.any_built = True
                self._alive[optimizer] = here()
                self._built_since_last_call.add(optimizer)
            add_group(optimizer, param_group)
            for onlooker in self._graphs.onlookers:
                onlooker.new_parameters(optimizer.param_groups[-1]["params"])

        return add_param_group

    def reset(self) -> None:
        """Forget all calls and names, as a forked child must."""
        self.namer = Namer(self._link, self._models, lambda inventory: inventory.optimized)
        self.calls = 0
        self._built_since_last_call: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._current: _Call | None = None
        self._scaled = False

    def built_at(self, optimizer: Optimizer) -> Place:
        """Return the line that built an optimizer."""
        return self._alive.get(optimizer, Place())

    def state_tensors(self) -> list[Tensor]:
        """Return the tensors of all optimizers' states and settings."""
        held = [
            (list(vars(o).get("state", {}).values()), vars(o).get("param_groups"))
            for o in self._alive
        ]
        return [leaf for leaf in tree_leaves(held) if isinstance(leaf, Tensor)]

    @skipped
    def _call(
        self, step: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if (call := self._begin(optimizer)) is None:
            return step(optimizer, *args, **kwargs)
        # The gradients of a closure, as Lightning passes one, exist only once it has run.
        if args and callable(args[0]):
            args = (call.after(args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs["closure"] = call.after(kwargs["closure"])
        try:
            result = step(optimizer, *args, **kwargs)
        finally:
            self._current = None
        self._end(call)
        return result

    @skipped
    def _scaled_call(
        self, step: Callable[..., Any], scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        calls, self._scaled = self.calls, scaler.is_enabled()
        try:
            result = step(scaler, optimizer, *args, **kwargs)
            if self.calls == calls and self._scaled:  # The scaler has skipped the update.
                self._call(lambda _: None, optimizer)
            return result
        finally:
            self._scaled = False

    @uncompiled
    def _begin(self, optimizer: Optimizer) -> "_Call | None":
        """Return the call to record, or None for one inside another optimizer's call."""
        link, graphs, steps = self._link, self._graphs, self._steps
        if self._current:
            self._current.optimizers.append(optimizer)
        if self._current or link.finished:
            return None
        if not link.is_rank:
            link.become_rank()
        if link.order.request.question == "shares" and not self.calls:
            link.remarks.unseeded += repeatable.unseeded_lines()
        self.calls += 1
        self._alive.setdefault(optimizer, Place())  # An unpickled one has not been noted yet.
        for onlooker in graphs.onlookers:
            onlooker.optimizing(optimizer, graphs.current)
        if graphs.current:
            graphs.current.use.trains = True
        named = self.namer.named(_parameters(optimizer), self._trained, optimizer)
        if link.order.two_commands and named and min(named) not in link.remarks.optimizers:
            link.remarks.optimizers[min(named)] = settings_of(
                optimizer, self.built_at(optimizer), may_wait=graphs.current is None
            )
        if optimizer in self._built_since_last_call and steps.updated:
            steps.updated |= set(named)  # A new optimizer starts a step of its own.
        self._built_since_last_call.clear()
        graphs.now_or_at_replay(partial(steps.open, named, steps.sample_state()))
        call = _Call(optimizer, named, self._sampler, link.rank, self._scaled)
        if steps.wants_start:
            call.samples["start"] = self._sampler.passing(call.weights("start"))
        call.take_gradients()
        self._current = call
        return call

    @uncompiled
    def _end(self, call: "_Call") -> None:
        def record() -> None:
            taken = [snapshot for sample in call.samples.values() for snapshot in sample()]
            self._steps.record(call.named, taken)

        call.samples["weights and state"] = self._sampler.lasting(call.weights_and_state)
        self._graphs.now_or_at_replay(record)

    def _trained(self) -> set[int]:
        return {id(parameter) for optimizer in self._alive for parameter in _parameters(optimizer)}


class _Call:
    """One call of an optimizer's `step`."""

    def __init__(
        self, optimizer: Optimizer, named: Named, sampler: Sampler, rank: int, is_scaled: bool
    ) -> None:
        self.optimizers = [optimizer]
        """The optimizer, and any optimizers that its `step` calls."""
        self.named, self._sampler, self._rank = named, sampler, rank
        self._role: Role = "scaled" if is_scaled else "value"
        self.samples: dict[str, Sample] = {}

    def weights(self, role: Role) -> dict[Key, Tensor]:
        return {Key(name, "weight", self._rank, role): p for name, p in self.named.items()}

    def weights_and_state(self) -> Mapping[Key, Tensor]:
        state = state_of(self.optimizers, self.named)
        keyed = {Key(name, "state", self._rank, "optimizer"): t for name, t in state.items()}
        return self.weights("value") | keyed

    @uncompiled
    def take_gradients(self) -> None:
        self.samples["gradients"] = self._sampler.with_latecomers(self._gradients)

    def _gradients(self) -> dict[Key, Tensor | None]:
        return {
            Key(name, "param_grad", self._rank, self._role): gradient_in(GRADIENTS, parameter)
            for name, parameter in self.named.items()
        }

    @uncompiled
    def after(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Return a closure that runs the given one, and then samples the gradients."""
        return partial(self._run_closure, closure)

    @skipped
    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self.take_gradients()
        return loss


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    groups = vars(optimizer).get("param_groups") or getattr(optimizer, "param_groups", ())
    return list({id(p): p for group in groups for p in group["params"]}.values())


def _method(function: Callable[..., Any], real: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method that calls `function` with `real` as an extra first argument."""

    def method(*args: Any, **kwargs: Any) -> Any:
        return function(real, *args, **kwargs)

    return skipped(method)
