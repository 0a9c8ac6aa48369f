"""What is compared besides outputs and gradients. A reproducer holds only the watch it needs."""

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
    """What the loop needs of a recorder."""

    def add(
        self,
        name: str,
        kind: TensorKind,
        value: Tensor | None,
        role: Role = ...,
        settled: bool = ...,
    ) -> None: ...

    def end_step(self) -> None: ...


def look_again(recorder: Tape, held: Held) -> None:
    """At the last moment when TE promises that these are valid: a copy alone would hide that."""
    for name, kind, tensor in held:
        if tensor is not None:
            recorder.add(name, kind, tensor, "later")
    held.clear()


def record_buffers(recorder: Tape, modules: Modules, initial: bool) -> None:
    for prefix, module in modules:
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.numel():
                label = f"{prefix}.{name}{'@start' if initial else ''}"
                recorder.add(label, "state", buffer, "initial" if initial else "value")


def record_attributes(
    case: Setup, recorder: Tape, modules: Modules, parameters: Parameters, initial: bool
) -> None:
    """The tensors that are neither buffers nor trained."""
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
    if case.quantized:
        for prefix, module in modules:
            for name, tensor in dict(scaling_state(module)).items():
                recorder.add(f"{prefix}.{name}", "state", tensor)


def record_factors(case: Setup, recorder: Tape, layers: list[Any]) -> None:
    """A hook that follows a layer's last capture shows nowhere else."""
    if case.capture_hooks != "none":
        for name, layer in zip(case.layer_names, layers, strict=True):
            recorder.add(f"{name}.factors", "state", torch.tensor([*layer.factors.values()]))


def count_hook_calls(layers: list[Any], parameters: Parameters) -> Counter[str]:
    """How often each parameter's hook fires with a gradient."""
    counts = Counter[str]()

    def count(name: str, gradient: Tensor | None) -> None:
        # Autograd also calls hooks for a gradient of None, which TE rightly leaves out of a graph.
        counts[name] += gradient is not None

    for name, parameter in parameters.items():
        if parameter.requires_grad and (register := delayed_hook(layers, parameter)):
            register(partial(count, name, parameter))
        elif parameter.requires_grad:
            parameter.register_hook(partial(count, name))
    return counts


def record_hook_calls(recorder: Tape, parameters: Parameters, hook_calls: Counter[str]) -> None:
    by_layer: dict[str, list[int]] = {}
    for name in parameters:
        by_layer.setdefault(".".join(name.split(".")[:2]), []).append(hook_calls.pop(name, 0))
    for layer, counts in by_layer.items():
        recorder.add(
            f"{layer}.hook_calls", "state", torch.tensor(counts, device="cpu"), "hook_calls"
        )
