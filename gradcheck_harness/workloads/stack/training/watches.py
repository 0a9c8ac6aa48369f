"""Recording what is compared besides outputs and gradients, such as buffers and hook calls.

A reproducer includes only the functions that its failure needs.
"""

from collections import Counter
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ....core.failure import TensorKind
from ....record.recorder import Role
from .attributes import contents
from .fp8 import scaling_state
from .gradients import delayed_hook
from .layers import Modules, Parameters
from .setup import Setup

Held = list[tuple[str, TensorKind, Tensor | None]]


class Tape(Protocol):
    """The part of a recorder that the training loop uses."""

    def add(
        self,
        name: str,
        kind: TensorKind,
        value: Tensor | None,
        role: Role = ...,
        settled: bool = ...,
    ) -> None:
        """Record a tensor in the current step. A `settled` tensor stays unchanged until it ends."""

    def end_step(self) -> None:
        """Finish the current step."""


def look_again(recorder: Tape, held: Held) -> None:
    """Record tensors again, at the last moment when TE promises that they are valid.

    The copy that was recorded at first cannot show that a tensor was overwritten too early.
    """
    for name, kind, tensor in held:
        if tensor is not None:
            recorder.add(name, kind, tensor, "later")
    held.clear()


def record_buffers(recorder: Tape, modules: Modules, initial: bool) -> None:
    """Record the modules' buffers, before training or after a step."""
    for prefix, module in modules:
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.numel():
                label = f"{prefix}.{name}{'@start' if initial else ''}"
                recorder.add(label, "state", buffer, "initial" if initial else "value")


def record_attributes(
    case: Setup, recorder: Tape, modules: Modules, parameters: Parameters, initial: bool
) -> None:
    """Record the layers' tensors that are neither buffers nor trained."""
    if case.own_model:
        known = set(parameters.values())
        found = {
            name: t for name, t in contents(modules) if isinstance(t, Tensor) and t not in known
        }
        found |= {name: p for name, p in parameters.items() if not p.requires_grad}
        for name, tensor in found.items():
            if tensor.numel() and not tensor.is_meta:
                label = f"{name}{'@start' if initial else ''}"
                recorder.add(label, "state", tensor, "initial" if initial else "attribute")


def record_scaling(case: Setup, recorder: Tape, modules: Modules) -> None:
    """Record the modules' FP8 scales and amax histories."""
    if case.quantized:
        for prefix, module in modules:
            for name, tensor in dict(scaling_state(module)).items():
                recorder.add(f"{prefix}.{name}", "state", tensor)


def record_factors(case: Setup, recorder: Tape, layers: list[Any]) -> None:
    """Record the factors that the capture hooks change.

    Nothing else would show whether the hook that follows a layer's last capture has run.
    """
    if case.capture_hooks != "none":
        for name, layer in zip(case.layer_names, layers, strict=True):
            recorder.add(f"{name}.factors", "state", torch.tensor([*layer.factors.values()]))


def count_hook_calls(layers: list[Any], parameters: Parameters) -> Counter[str]:
    """Return a live count of how often each parameter's hook gets a gradient."""
    counts = Counter[str]()

    def count(name: str, gradient: Tensor | None) -> None:
        # Autograd also calls hooks with None. TE rightly omits those calls, so they do not count.
        counts[name] += gradient is not None

    for name, parameter in parameters.items():
        if parameter.requires_grad and (register := delayed_hook(layers, parameter)):
            register(partial(count, name, parameter))
        elif parameter.requires_grad:
            parameter.register_hook(partial(count, name))
    return counts


def record_hook_calls(recorder: Tape, parameters: Parameters, hook_calls: Counter[str]) -> None:
    """Record each layer's counts, and start them again from zero."""
    by_layer: dict[str, list[int]] = {}
    for name in parameters:
        by_layer.setdefault(".".join(name.split(".")[:2]), []).append(hook_calls.pop(name, 0))
    for layer, counts in by_layer.items():
        recorder.add(
            f"{layer}.hook_calls", "state", torch.tensor(counts, device="cpu"), "hook_calls"
        )
