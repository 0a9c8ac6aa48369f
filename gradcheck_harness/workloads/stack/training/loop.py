"""The training loop, which is the same for the eager run and the graphed run.

Reproducers are cut from this source, so it must follow the rules in `excerpt/__init__.py`.
"""

import gc
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ....devices.emulation import streams
from ....devices.engine import MemoryWatch
from . import checks, fp8, gradients, watches
from .arguments import GraphApi
from .capture import Examples, capture, evaluating
from .feed import first_inputs, keywords, noise, rotary_table
from .layers import after_capture, between_steps, build_stack, named_modules
from .observer import Observer
from .setup import Setup
from .watches import unregistered_weights

InFlight = tuple[int, int]
"""A chunk and a microbatch, from the start of their forward pass to the end of their backward."""


@dataclass
class TrainingRun:
    """One run of a case, with or without graphs. Call `train` once, and then drop the object."""

    case: Setup
    api: GraphApi
    """How to call `make_graphed_callables`. An eager run does not use it."""
    recorder: watches.Tape
    graphs: bool
    examples: Examples
    """The real inputs of the user's layers. The first run fills it in, and capture reads it."""
    steps: int
    cached: bool
    """Whether TE caches the quantized weights from one microbatch to the next."""
    memory: MemoryWatch
    observer: Observer

    def train(self) -> None:
        """Train as one pipeline rank, whose chunks feed each other."""
        case = self.case
        self._build()
        self._prepare_calls()
        self._start_recording()
        for step in range(1, self.steps + 1):
            if case.captures_midway and self.graphs and step in case.capture_steps:
                if case.recapture and step == case.last_capture:
                    for call in 2 * [*self.calls.values()]:  # a second reset must do no harm
                        call.reset()
                    self._restore_layers()
                self._capture_midway(step)
            if case.evaluation != "none" and step > 1:
                self._evaluate(step)
            gradients.clear_gradients(case, self.trained)
            for action, chunk, microbatch in case.passes:
                if action == "forward":
                    self.forward(step, chunk, microbatch)
                elif not case.delayed or action == "backward":
                    self.backward(step, chunk, microbatch)
                else:  # With delayed weight gradients, each chunk is one layer.
                    call = self.calls[chunk, 0 if case.shared else microbatch]
                    for module in (
                        [call]
                        if self.graphs and (not case.eager_steps or step > case.eager_steps)
                        else gradients.delayed_modules(call)
                    ):
                        module.backward_dw()
                self.observer.after_pass(action, chunk, microbatch)
            self._record_step()
            gradients.update(case, self.trained)
            between_steps(case, self.layers, step)

    def forward(self, step: int, chunk: int, microbatch: int) -> None:
        """Run one microbatch through one chunk's layers."""
        case = self.case
        self._start_forward(step, chunk, microbatch)
        carried = self.inputs[chunk, microbatch]
        # Megatron opens one autocast per chunk for delayed scaling, and otherwise one per layer.
        with fp8.autocast(self.recipe) if case.recipe == "delayed" else nullcontext():
            for index, prefix in case.chunk_layers[chunk].items():
                self._keep_example(index, carried)
                # The samples have the opposite order, which tests that keywords are paired by name.
                named = (
                    dict(reversed(keywords(case, self.tables, index, step, microbatch).items()))
                    if case.has_keywords
                    else {}
                )
                self.keyword_inputs[chunk, microbatch] += trainable_keywords(prefix, named)
                returned = self._call_layer(step, index, microbatch, carried, named)
                operands = carried, named
                if case.own_model:
                    results = tree_leaves(returned)
                    passed_on = 0 if is_loss(results, carried) else len(carried)
                    checks.check_outputs(prefix, results, passed_on)
                    # After a loss, the next layer gets the same inputs, as new leaves.
                    carried = results[:passed_on] or [
                        send(case, t, t.requires_grad) for t in carried
                    ]
                elif case.several_outputs:
                    carried, results, passed_on = [returned[0]], returned, 1
                else:
                    carried = results = [returned]
                    passed_on = 1
                self.observer.called(index, operands, results)
                self._record_outputs(step, chunk, microbatch, prefix, results, passed_on)
        self.outputs[chunk, microbatch] = carried
        if chunk + 1 < case.chunks:
            self.inputs[chunk + 1, microbatch] = [send(case, t, t.requires_grad) for t in carried]

    def backward(self, step: int, chunk: int, microbatch: int) -> None:
        """Backpropagate from the next chunk's gradients, or from random ones."""
        case = self.case
        if case.reuse_buffers:  # An output is then valid only until its own backward pass.
            watches.look_again(self.recorder, self.held_outputs[chunk, microbatch])
        roots = self.outputs.pop((chunk, microbatch))
        incoming = self.received.pop((chunk, microbatch), None) or [
            noise(case, root, "loss", step, microbatch, position) if root.requires_grad else None
            for position, root in enumerate(roots)
        ]
        pairs = [
            (root, gradient)
            for root, gradient in zip(roots, incoming, strict=True)
            if root.requires_grad and gradient is not None
        ]
        pairs += [
            (t, noise(case, t, name, step))
            for name, t in self.side_outputs.pop((chunk, microbatch))
        ]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))
        if case.reuse_buffers:  # An input gradient is valid until the next backward pass is done.
            watches.look_again(self.recorder, self.held)
        self.held.extend(self.held_outputs.pop((chunk, microbatch)))
        self._send_gradients_back(chunk, microbatch)

    def _build(self) -> None:
        """Build the layers, and everything else that must exist before a capture."""
        case = self.case
        self.layers, self.parameters = build_stack(case)
        self.modules = named_modules(case, self.layers)
        if case.own_model:
            self.parameters |= unregistered_weights(self.modules, self.parameters)
        self.trained = [p for p in self.parameters.values() if p.requires_grad]
        gradients.allocate_gradients(case, self.trained)
        self.recipe = fp8.make_recipe(case) if case.quantized else None
        self.tables = (
            [rotary_table(case, c) for c in range(case.chunks)] if case.rotary != "none" else []
        )

    def _prepare_calls(self) -> None:
        """Choose what to call for each layer and microbatch: its graph, or the layer itself."""
        case = self.case
        if case.captures_midway:
            self.calls = {slot: self.layers[slot[0]] for slot in case.slots}
            self.forwards = [layer.forward for layer in self.layers]
        else:
            with self.memory.capturing() if self.graphs else nullcontext():
                self.calls = (
                    capture(
                        case,
                        self.api,
                        self.layers,
                        self.examples,
                        self.tables,
                        self.recipe,
                        self.cached,
                    )
                    if self.graphs
                    else {slot: self.layers[slot[0]] for slot in case.slots}
                )
        after_capture(case, self.layers)
        if case.replay_on != "current":
            self.stream = torch.cuda.Stream() if case.device == "cuda" else streams.Stream()

    def _start_recording(self) -> None:
        """Install the hooks, record the initial state, and start with no microbatch in flight."""
        self.hook_calls = watches.count_hook_calls(self.layers, self.parameters)
        gradients.install_hooks(self.case, self.layers, self.trained)
        self.observer.attach(self.layers, self.parameters)
        watches.record_buffers(self.recorder, self.modules, True)
        watches.record_attributes(self.case, self.recorder, self.modules, self.parameters, True)
        self.inputs: dict[InFlight, list[Tensor]]
        self.outputs: dict[InFlight, list[Tensor]]
        self.received: dict[InFlight, list[Any]]  # the gradients that the next chunk sent back
        self.inputs, self.outputs, self.received = {}, {}, {}
        self.side_outputs: dict[InFlight, list[tuple[str, Tensor]]] = {}  # no layer takes these
        self.keyword_inputs: dict[InFlight, list[tuple[str, Tensor]]] = {}
        self.held_outputs: dict[InFlight, watches.Held] = {}
        self.held: watches.Held = []

    def _restore_layers(self) -> None:
        """Undo a capture without `_order`, which replaces `forward` and `backward_dw`."""
        for layer, own in zip(self.layers, self.forwards, strict=True):
            layer.forward = own
            vars(layer).pop("backward_dw", None)

    def _capture_midway(self, step: int) -> None:
        """Capture the graphs just before this step, with the gradient hooks already installed."""
        case = self.case
        self.observer.capturing(True)
        gc.collect()  # Autograd's nodes from earlier steps would tie the capture to their stream.
        with (
            self.memory.capturing() if step == case.last_capture else nullcontext(),
            gradients.idle_hooks(self.trained) if case.grads == "main_grad" else nullcontext(),
        ):
            self.calls = capture(
                case, self.api, self.layers, self.examples, self.tables, self.recipe, self.cached
            )
        self.observer.capturing(False)
        self.hook_calls.clear()

    def _evaluate(self, step: int) -> None:
        """Run the forward passes in evaluation mode. The negative step selects separate data."""
        with evaluating(self.layers):
            for action, chunk, microbatch in self.case.passes:
                if action == "forward":
                    self.forward(-step, chunk, microbatch)

    def _start_forward(self, step: int, chunk: int, microbatch: int) -> None:
        """Make the first chunk's inputs, and the lists that the forward pass fills."""
        case = self.case
        if not chunk:
            if case.shared:  # This microbatch will replay the same graphs as the previous one.
                watches.look_again(self.recorder, self.held)
            self.inputs[0, microbatch] = [
                send(case, t, case.input_grad) for t in first_inputs(case, step, microbatch)
            ]
        self.side_outputs[chunk, microbatch] = []
        self.keyword_inputs[chunk, microbatch] = []
        self.held_outputs[chunk, microbatch] = []

    def _keep_example(self, index: int, carried: list[Tensor]) -> None:
        """Copy the first inputs that a user's layer gets. Its samples are modelled on them."""
        if self.case.own_model and index not in self.examples:
            self.examples[index] = [
                (t.detach().clone(), t.stride(), t.requires_grad) for t in carried
            ]

    def _call_layer(
        self, step: int, index: int, microbatch: int, carried: list[Tensor], named: dict[str, Any]
    ) -> Any:
        """Call one layer or its graph, inside the autocasts that apply to that layer alone."""
        case = self.case
        with (
            fp8.autocast(self.recipe)
            if case.recipe not in ("none", "delayed")
            and (not case.first_last_bf16 or case.quantized_layers[index])
            else nullcontext(),
            fp8.torch_autocast(case) if case.torch_autocast else nullcontext(),
            self.observer.watching(index),
        ):
            return self.calls[index, 0 if case.shared else microbatch](
                *carried,
                **named,
                **({"is_first_microbatch": microbatch == 0} if self.cached else {}),
                **(
                    replay_options(case, self.layers[index], abs(step), self.graphs, self.stream)
                    if case.replay_on != "current"
                    else {}
                ),
            )

    def _record_outputs(
        self,
        step: int,
        chunk: int,
        microbatch: int,
        prefix: str,
        results: list[Any],
        passed_on: int,
    ) -> None:
        """Record a layer's outputs. The first `passed_on` of them go to the next layer."""
        case = self.case
        for position, output in enumerate(results):
            name = f"{prefix}.output{label(case, position)}.mb{microbatch + 1}"
            if case.evaluation != "none" and step < 0:
                name += ".evaluation"
            self.recorder.add(name, "output", output)
            self.held_outputs[chunk, microbatch].append((name, "output", detached(output)))
            if case.several_outputs and output is not None and output.requires_grad:
                if case.own_model:
                    output.register_hook(partial(in_layout_of, torch.empty_like(output)))
                if position >= passed_on:
                    self.side_outputs[chunk, microbatch].append((name, output))

    def _send_gradients_back(self, chunk: int, microbatch: int) -> None:
        """Record the gradients of a chunk's inputs, and copy them for the previous chunk."""
        sent = self.inputs.pop((chunk, microbatch))
        for position, tensor in enumerate(sent):
            if tensor.requires_grad:
                name = f"chunk{chunk + 1}.input{label(self.case, position)}.mb{microbatch + 1}"
                self.recorder.add(name, "input_grad", tensor.grad)
                self.held.append((name, "input_grad", tensor.grad))
        for name, tensor in self.keyword_inputs.pop((chunk, microbatch)):
            self.recorder.add(f"{name}.mb{microbatch + 1}", "input_grad", tensor.grad)
        if chunk:
            self.received[chunk - 1, microbatch] = [
                None if t.grad is None else t.grad.detach().clone() for t in sent
            ]

    def _record_step(self) -> None:
        """Record the parameters' gradients and the layers' state after a step's last pass."""
        case = self.case
        watches.look_again(self.recorder, self.held)
        self.observer.after_step()
        for name, parameter in self.parameters.items():
            self.recorder.add(
                name, "param_grad", gradients.gradient_of(case, parameter), settled=True
            )
        watches.record_buffers(self.recorder, self.modules, False)
        watches.record_attributes(case, self.recorder, self.modules, self.parameters, False)
        watches.record_factors(case, self.recorder, self.layers)
        watches.record_scaling(case, self.recorder, self.modules)
        watches.record_hook_calls(self.recorder, self.parameters, self.hook_calls)
        self.recorder.end_step()


def replay_options(case: Setup, layer: Any, step: int, graphs: bool, stream: Any) -> dict[str, Any]:
    """Return the keywords that choose the replay's stream. An eager call takes none."""
    if not graphs or step <= case.eager_steps or layer.training == (case.evaluation == "graphed"):
        return {}
    return {
        "cuda_graph_stream": stream,
        **({"cuda_graph_event": layer.event} if case.replay_on == "event" else {}),
    }


def send(case: Setup, tensor: Tensor, requires_grad: bool) -> Tensor:
    """Copy a tensor into a new leaf, as a pipeline send would."""
    return (
        tensor.detach()
        .clone()
        .requires_grad_(requires_grad and (not case.own_model or tensor.is_floating_point()))
    )


def is_loss(results: list[Any], inputs: list[Tensor]) -> bool:
    """Return whether a layer reduced its larger inputs to a single number."""
    only = results[0] if len(results) == 1 else None
    return isinstance(only, Tensor) and only.numel() == 1 < max(len(inputs), inputs[0].numel())


def trainable_keywords(layer: str, named: dict[str, Any]) -> list[tuple[str, Tensor]]:
    """Return the keyword tensors that need a gradient, each with a name."""
    return [
        (f"{layer}.{key}{position + 1 if position else ''}", tensor)
        for key, value in named.items()
        for position, tensor in enumerate(tree_leaves(value))
        if tensor.requires_grad
    ]


def label(case: Setup, position: int) -> int | str:
    """Return the suffix that numbers the tensors after the first."""
    return position + 1 if case.several_outputs and position else ""


def detached(output: Tensor | None) -> Tensor | None:
    """Detach an output, which may be None."""
    return None if output is None else output.detach()


def in_layout_of(like: Tensor, gradient: Tensor | None) -> Tensor | None:
    """Give a gradient its output's layout, as a graph does, so that both runs round alike."""
    if gradient is None or gradient.stride() == like.stride():
        return None
    return like.copy_(gradient)
