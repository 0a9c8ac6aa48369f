"""The one training loop. Reproducers are excerpts of it: see `workloads.excerpt` for the rules."""

import gc
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ....devices.emulation import streams
from ....devices.engine import MemoryWatch
from . import checks, fp8, gradients, watches
from .arguments import GraphApi
from .attributes import unregistered_weights
from .capture import Examples, capture, evaluating
from .feed import first_inputs, keywords, noise, rotary_table
from .layers import after_capture, between_steps, build_stack, named_modules
from .observer import Observer
from .setup import Setup


def train(
    case: Setup,
    api: GraphApi,
    recorder: watches.Tape,
    graphs: bool,
    examples: Examples,
    steps: int,
    cached: bool,
    memory: MemoryWatch,
    observer: Observer,
) -> None:
    """One rank's pipeline. Chunks are chained, and a copy stands in for each send."""
    layers, parameters = build_stack(case)
    modules = named_modules(case, layers)
    if case.own_model:
        parameters |= unregistered_weights(modules, parameters)
    trained = [parameter for parameter in parameters.values() if parameter.requires_grad]
    gradients.allocate_gradients(case, trained)
    recipe = fp8.make_recipe(case) if case.quantized else None
    tables = [rotary_table(case, c) for c in range(case.chunks)] if case.rotary != "none" else []
    if case.captures_midway:
        calls = {slot: layers[slot[0]] for slot in case.slots}
        forwards = [layer.forward for layer in layers]
    else:
        with memory.capturing() if graphs else nullcontext():
            calls = (
                capture(case, api, layers, examples, tables, recipe, cached)
                if graphs
                else {slot: layers[slot[0]] for slot in case.slots}
            )
    after_capture(case, layers)
    if case.replay_on != "current":
        stream = torch.cuda.Stream() if case.device == "cuda" else streams.Stream()
    hook_calls = watches.count_hook_calls(layers, parameters)
    gradients.install_hooks(case, layers, trained)
    observer.attach(layers, parameters)
    watches.record_buffers(recorder, modules, True)
    watches.record_attributes(case, recorder, modules, parameters, True)

    # By chunk and microbatch, for as long as each is in flight.
    inputs: dict[tuple[int, int], list[Tensor]]
    outputs: dict[tuple[int, int], list[Tensor]]
    received: dict[tuple[int, int], list[Any]]
    inputs, outputs, received = {}, {}, {}
    side_outputs: dict[tuple[int, int], list[tuple[str, Tensor]]] = {}
    keyword_inputs: dict[tuple[int, int], list[tuple[str, Tensor]]] = {}
    held_outputs: dict[tuple[int, int], watches.Held] = {}
    held: watches.Held = []

    def forward(step: int, chunk: int, microbatch: int) -> None:
        if not chunk:
            if case.shared:
                watches.look_again(recorder, held)  # the next microbatch replays the same graphs
            inputs[0, microbatch] = [
                send(case, t, case.input_grad) for t in first_inputs(case, step, microbatch)
            ]
        carried = inputs[chunk, microbatch]
        side_outputs[chunk, microbatch] = []
        keyword_inputs[chunk, microbatch] = []
        held_outputs[chunk, microbatch] = []
        # Megatron opens one autocast per chunk for delayed scaling, and otherwise one per layer.
        with fp8.autocast(recipe) if case.recipe == "delayed" else nullcontext():
            for index, prefix in case.chunk_layers[chunk].items():
                if case.own_model and index not in examples:
                    examples[index] = [
                        (t.detach().clone(), t.stride(), t.requires_grad) for t in carried
                    ]
                # Reversed against the samples, since keywords must be matched by name.
                named = (
                    dict(reversed(keywords(case, tables, index, step, microbatch).items()))
                    if case.has_keywords
                    else {}
                )
                keyword_inputs[chunk, microbatch] += trainable_keywords(prefix, named)
                with (
                    fp8.autocast(recipe)
                    if case.recipe not in ("none", "delayed")
                    and (not case.first_last_bf16 or case.quantized_layers[index])
                    else nullcontext(),
                    fp8.torch_autocast(case) if case.torch_autocast else nullcontext(),
                    observer.watching(index),
                ):
                    returned = calls[index, 0 if case.shared else microbatch](
                        *carried,
                        **named,
                        **({"is_first_microbatch": microbatch == 0} if cached else {}),
                        **(replay_options(abs(step), index) if case.replay_on != "current" else {}),
                    )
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
                observer.called(index, operands, results)
                for position, output in enumerate(results):
                    name = f"{prefix}.output{label(case, position)}.mb{microbatch + 1}"
                    if case.evaluation != "none" and step < 0:
                        name += ".evaluation"
                    recorder.add(name, "output", output)
                    held_outputs[chunk, microbatch].append((name, "output", detached(output)))
                    if case.several_outputs and output is not None and output.requires_grad:
                        if case.own_model:
                            output.register_hook(partial(in_layout_of, torch.empty_like(output)))
                        if position >= passed_on:
                            side_outputs[chunk, microbatch].append((name, output))
        outputs[chunk, microbatch] = carried
        if chunk + 1 < case.chunks:
            inputs[chunk + 1, microbatch] = [send(case, t, t.requires_grad) for t in carried]

    def backward(step: int, chunk: int, microbatch: int) -> None:
        if case.reuse_buffers:  # an output lasts until its own backward
            watches.look_again(recorder, held_outputs[chunk, microbatch])
        roots = outputs.pop((chunk, microbatch))
        incoming = received.pop((chunk, microbatch), None) or [
            noise(case, root, "loss", step, microbatch, position) if root.requires_grad else None
            for position, root in enumerate(roots)
        ]
        pairs = [
            (root, gradient)
            for root, gradient in zip(roots, incoming, strict=True)
            if root.requires_grad and gradient is not None
        ]
        pairs += [
            (t, noise(case, t, name, step)) for name, t in side_outputs.pop((chunk, microbatch))
        ]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))
        if case.reuse_buffers:  # and an input gradient until the next backward is done
            watches.look_again(recorder, held)
        held.extend(held_outputs.pop((chunk, microbatch)))
        sent = inputs.pop((chunk, microbatch))
        for position, tensor in enumerate(sent):
            if tensor.requires_grad:
                name = f"chunk{chunk + 1}.input{label(case, position)}.mb{microbatch + 1}"
                recorder.add(name, "input_grad", tensor.grad)
                held.append((name, "input_grad", tensor.grad))
        for name, tensor in keyword_inputs.pop((chunk, microbatch)):
            recorder.add(f"{name}.mb{microbatch + 1}", "input_grad", tensor.grad)
        if chunk:
            received[chunk - 1, microbatch] = [
                None if t.grad is None else t.grad.detach().clone() for t in sent
            ]

    if case.replay_on != "current":

        def replay_options(step: int, index: int) -> dict[str, Any]:
            """A layer that runs without its graph takes none."""
            if (
                not graphs
                or step <= case.eager_steps
                or layers[index].training == (case.evaluation == "graphed")
            ):
                return {}
            return {
                "cuda_graph_stream": stream,
                **({"cuda_graph_event": layers[index].event} if case.replay_on == "event" else {}),
            }

    for step in range(1, steps + 1):
        if case.captures_midway and graphs and step in case.capture_steps:
            if case.recapture and step == case.last_capture:
                for call in 2 * [*calls.values()]:  # a second reset must do no harm
                    call.reset()
                for layer, own in zip(layers, forwards, strict=True):
                    layer.forward = own  # without an order, capture has replaced these two
                    vars(layer).pop("backward_dw", None)
            observer.capturing(True)
            gc.collect()  # or autograd's nodes of earlier steps tie the capture to their stream
            with (
                memory.capturing() if step == case.last_capture else nullcontext(),
                gradients.idle_hooks(trained) if case.grads == "main_grad" else nullcontext(),
            ):
                calls = capture(case, api, layers, examples, tables, recipe, cached)
            observer.capturing(False)
            hook_calls.clear()
        if case.evaluation != "none" and step > 1:
            with evaluating(layers):
                for action, chunk, microbatch in case.passes:
                    if action == "forward":
                        forward(-step, chunk, microbatch)  # on data of its own
        gradients.clear_gradients(case, trained)
        for action, chunk, microbatch in case.passes:
            if action == "forward":
                forward(step, chunk, microbatch)
            elif not case.delayed or action == "backward":
                backward(step, chunk, microbatch)
            else:  # each chunk is one layer
                call = calls[chunk, 0 if case.shared else microbatch]
                for module in (
                    [call]
                    if graphs and (not case.eager_steps or step > case.eager_steps)
                    else gradients.delayed_modules(call)
                ):
                    module.backward_dw()
            observer.after_pass(action, chunk, microbatch)
        watches.look_again(recorder, held)
        observer.after_step()
        for name, parameter in parameters.items():
            recorder.add(name, "param_grad", gradients.gradient_of(case, parameter), settled=True)
        watches.record_buffers(recorder, modules, False)
        watches.record_attributes(case, recorder, modules, parameters, False)
        watches.record_factors(case, recorder, layers)
        watches.record_scaling(case, recorder, modules)
        watches.record_hook_calls(recorder, parameters, hook_calls)
        recorder.end_step()
        gradients.update(case, trained)
        between_steps(case, layers, step)


def send(case: Setup, tensor: Tensor, requires_grad: bool) -> Tensor:
    return (
        tensor.detach()
        .clone()
        .requires_grad_(requires_grad and (not case.own_model or tensor.is_floating_point()))
    )


def is_loss(results: list[Any], inputs: list[Tensor]) -> bool:
    only = results[0] if len(results) == 1 else None
    return isinstance(only, Tensor) and only.numel() == 1 < max(len(inputs), inputs[0].numel())


def trainable_keywords(layer: str, named: dict[str, Any]) -> list[tuple[str, Tensor]]:
    return [
        (f"{layer}.{key}{position + 1 if position else ''}", tensor)
        for key, value in named.items()
        for position, tensor in enumerate(tree_leaves(value))
        if tensor.requires_grad
    ]


def label(case: Setup, position: int) -> int | str:
    return position + 1 if case.several_outputs and position else ""


def detached(output: Tensor | None) -> Tensor | None:
    return None if output is None else output.detach()


def in_layout_of(like: Tensor, gradient: Tensor | None) -> Tensor | None:
    """A graph copies a gradient into its output's layout. Eager must too, to round the same."""
    if gradient is None or gradient.stride() == like.stride():
        return None
    return like.copy_(gradient)
