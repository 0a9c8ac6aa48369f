"""The one training loop. It is handed callables, and does not know whether they are graphs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..cases.case import Case
from ..cases.schedules import Pass, passes
from ..engines.engine import Engine
from ..errors import UsageError
from ..results import AT_START, HOOK_CALLS
from ..stacks.feed import Feed
from ..stacks.stack import Layer, Stack
from .gradients import Gradients
from .trace import Key, Signature, StepRecord, Trace


class Runner(NamedTuple):
    """How one layer runs for one microbatch."""

    forward: Callable[..., Any]
    weight_gradients: Callable[[], None]


class Observer:
    """Looks on while a failing case runs again. This one does nothing."""

    def attach(self, training: "Training") -> None: ...

    def watching(self, layer: Layer) -> AbstractContextManager[Any]:
        return nullcontext()

    def after_pass(self, step: int, done: Pass) -> None: ...

    def after_step(self, step: int) -> None: ...


@dataclass
class _InFlight:
    """One microbatch in one chunk, between its forward and its backward."""

    inputs: Sequence[Tensor]
    carried: Sequence[Tensor] = ()
    """The outputs that feed the next layer."""
    side_outputs: list[tuple[str, Tensor]] = field(default_factory=list)
    held: dict[Key, Tensor] = field(default_factory=dict)


class Training:
    """One rank's pipeline. Chunks are chained, and a copy stands in for each send."""

    def __init__(self, case: Case, engine: Engine, observer: Observer | None = None) -> None:
        self.case, self.engine = case, engine
        self.stack = Stack(case, engine)
        self.feed = Feed(case, engine.device)
        self.gradients = Gradients(case, self.stack)
        self._observer = observer or Observer()
        self._quantized = case.quantized_layers
        self._trace = Trace()
        self._in_flight: dict[tuple[int, int], _InFlight] = {}
        self._sent: dict[tuple[str, int, int], Sequence[Any]] = {}
        self._held: dict[Key, Tensor] = {}

    def run(self, runners: Sequence[Sequence[Runner]]) -> Trace:
        """Train, calling `runners[layer][microbatch]`, and return all that came of it."""
        self.gradients.install_hooks()
        self._observer.attach(self)
        schedule = passes(self.case.full_order())
        for step in range(1, self.case.steps + 1):
            record = StepRecord()
            self._trace.steps.append(record)
            if step == 1:
                for name, buffer in self.stack.buffers():
                    record.add(name + AT_START, "state", buffer)
            self.gradients.begin_step()
            for now in schedule:
                if now.action == "forward":
                    self._forward(step, now, runners)
                elif now.action == "backward":
                    self._backward(step, now)
                else:
                    for layer in self.stack.chunks[now.chunk]:
                        runners[layer.spec.index][now.microbatch].weight_gradients()
                self._observer.after_pass(step, now)
            self._look_again(self._held)
            self._observer.after_step(step)
            self._record_totals(record)
            self.gradients.update()
        self._trace.attention = self.engine.attention_in_use()
        return self._trace

    def _forward(self, step: int, now: Pass, runners: Sequence[Sequence[Runner]]) -> None:
        layers, record = self.stack.chunks[now.chunk], self._trace.steps[-1]
        if now.chunk:
            inputs = self._sent.pop(("forward", now.chunk, now.microbatch))
        else:
            if self.case.schedule == "shared":
                self._look_again(self._held)  # the next microbatch replays the same graphs
            fresh = self.feed.inputs(layers[0].spec, step, now.microbatch)
            inputs = [_send(tensor, self.case.input_grad) for tensor in fresh]
        flight = self._in_flight[now.chunk, now.microbatch] = _InFlight(inputs, inputs)
        # Megatron opens one autocast per chunk for delayed scaling, and otherwise one per layer.
        per_chunk = self.case.recipe == "delayed"
        with self._autocast(per_chunk):
            for layer in layers:
                index = layer.spec.index
                kwargs = self._keywords(layer, step, now.microbatch)
                if index not in self._trace.signatures:
                    self._trace.signatures[index] = [
                        Signature(t.detach().clone(), t.stride(), t.requires_grad)
                        for t in flight.carried
                    ]
                quantized = self._quantized[index] and not per_chunk
                with self._autocast(quantized), self._observer.watching(layer):
                    returned = runners[index][now.microbatch].forward(*flight.carried, **kwargs)
                outputs = _checked_outputs(layer, returned, len(inputs))
                flight.carried = outputs[: len(inputs)]
                for position, output in enumerate(outputs):
                    name = f"{layer.name}.{_label('output', position, now)}"
                    key = record.add(name, "output", output)
                    if output is None:
                        continue
                    flight.held[key] = output.detach()
                    if output.requires_grad:
                        output.register_hook(partial(_in_layout_of, record.values[key]))
                        if position >= len(inputs):
                            flight.side_outputs.append((name, output))
        if now.chunk + 1 < self.case.chunks:
            copies = [_send(tensor, tensor.requires_grad) for tensor in flight.carried]
            self._sent["forward", now.chunk + 1, now.microbatch] = copies

    def _backward(self, step: int, now: Pass) -> None:
        flight = self._in_flight.pop((now.chunk, now.microbatch))
        record = self._trace.steps[-1]
        if self.case.reuse_buffers:
            self._look_again(flight.held)  # with reuse, an output lasts until its own backward
        if now.chunk + 1 < self.case.chunks:
            received = self._sent.pop(("backward", now.chunk, now.microbatch))
        else:
            received = [
                self.feed.noise(t, "loss", step, now.microbatch, i) if t.requires_grad else None
                for i, t in enumerate(flight.carried)
            ]
        roots = [
            (output, gradient)
            for output, gradient in zip(flight.carried, received, strict=True)
            if gradient is not None and output.requires_grad
        ]
        roots += [(t, self.feed.noise(t, name, step)) for name, t in flight.side_outputs]
        if roots:
            torch.autograd.backward([root for root, _ in roots], [grad for _, grad in roots])
        if self.case.reuse_buffers:
            self._look_again(self._held)  # and an input gradient until the next backward is done
        self._held.update(flight.held)
        copies = []
        for position, tensor in enumerate(flight.inputs):
            if tensor.requires_grad:
                name = f"chunk{now.chunk + 1}.{_label('input', position, now)}"
                key = record.add(name, "input_grad", tensor.grad)
                if tensor.grad is not None:
                    self._held[key] = tensor.grad
            copies.append(
                _send(tensor.grad, False) if now.chunk and tensor.grad is not None else None
            )
        if now.chunk:
            self._sent["backward", now.chunk - 1, now.microbatch] = copies

    def _keywords(self, layer: Layer, step: int, microbatch: int) -> dict[str, Any]:
        # Reversed against the samples, since keywords must be matched by name.
        kwargs = dict(reversed(self.feed.kwargs(layer.spec, step, microbatch).items()))
        self._trace.has_kwargs |= bool(kwargs)
        if self.case.weight_cache:
            kwargs["is_first_microbatch"] = microbatch == 0
        return kwargs

    def _autocast(self, enabled: bool) -> AbstractContextManager[Any]:
        return self.engine.autocast(self.case) if enabled else nullcontext()

    def _look_again(self, held: dict[Key, Tensor]) -> None:
        self._trace.steps[-1].held.update({key: tensor.clone() for key, tensor in held.items()})
        held.clear()

    def _record_totals(self, record: StepRecord) -> None:
        for name in self.stack.parameters:
            record.add(name, "param_grad", self.gradients.read(name))
        for name, buffer in self.stack.buffers():
            record.add(name, "state", buffer)
        for layer in self.stack.layers if self.case.recipe != "none" else ():
            for prefix, module in layer.submodules:
                for name, tensor in self.engine.scaling_state(module):
                    record.add(f"{prefix}.{name}", "state", tensor)
        for name, calls in self.gradients.hook_calls().items():
            record.values[Key(f"{name}.{HOOK_CALLS}", "state")] = torch.tensor(calls, device="cpu")


def _label(noun: str, position: int, now: Pass) -> str:
    return f"{noun}{position + 1 if position else ''}.mb{now.microbatch + 1}"


def _send(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.detach().clone().requires_grad_(requires_grad and tensor.is_floating_point())


def _in_layout_of(output: Any, gradient: Tensor | None) -> Tensor | None:
    # A graph copies its incoming gradient into the output's layout. Eager must see that layout
    # too, or it may run another kernel and round differently.
    if gradient is None or gradient.stride() == output.stride():
        return None
    return torch.empty_like(output).copy_(gradient)


def _checked_outputs(layer: Layer, returned: object, carried: int) -> list[Any]:
    outputs = [returned] if isinstance(returned, Tensor) else tree_leaves(returned)
    tensors = [isinstance(output, Tensor) for output in outputs]
    graphable = all(output is None or isinstance(output, Tensor) for output in outputs)
    if tensors[:carried] != [True] * carried or not graphable:
        raise UsageError(
            f"{layer.name} returned {', '.join(type(o).__name__ for o in outputs) or 'nothing'}. "
            f"It must return the next layer's {carried} input(s), then only tensors or None."
        )
    return outputs
