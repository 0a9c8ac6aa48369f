"""Finding and recording what is compared besides outputs and gradients.

That is buffers, hook calls, and the values that a user's layer keeps in its attributes. A
reproducer includes only the functions that its failure needs.
"""

import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ....core.failure import TensorKind
from ....record.recorder import Role
from .fp8 import scaling_state
from .gradients import delayed_hook
from .layers import Modules, Parameters
from .setup import Setup

Held = list[tuple[str, TensorKind, Tensor | None]]
BOOKKEEPING = tuple(vars(nn.Module()))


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


def contents(modules: Modules) -> Iterator[tuple[str, Any]]:
    """Yield each named value that the modules' attributes reach, at any depth."""
    seen = {id(m): m for _, module in modules for m in (module, *module.buffers(False))}
    waiting = deque(pair for prefix, module in modules for pair in attributes_of(prefix, module))
    while waiting:
        name, value = waiting.popleft()
        if isinstance(value, int | float | str | None) or id(value) not in seen:
            seen[id(value)] = value
            yield name, value
            waiting += members_of(name, value)


def members_of(name: str, value: Any) -> list[tuple[str, Any]]:
    """Return the named items of a container, or the attributes of a user's object."""
    if isinstance(value, list | tuple | deque):
        return [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        # A key that is not a string may hold an address, so its item is named by position.
        items = enumerate(value.items())
        return [(f"{name}[{repr(k) if isinstance(k, str) else i}]", item) for i, (k, item) in items]
    if isinstance(value, nn.Module):  # a module that is not registered as a child
        parts = value._parameters | value._buffers | value._modules
        return [(f"{name}.{key}", part) for key, part in parts.items()] + attributes_of(name, value)
    package = type(value).__module__.partition(".")[0]
    library = package in ("torch", "transformer_engine") or package in sys.stdlib_module_names
    plain = isinstance(value, SimpleNamespace) or not (
        library or isinstance(value, ModuleType | type)
    )
    return attributes_of(name, value) if plain and not isinstance(value, Tensor) else []


def attributes_of(name: str, owner: Any) -> list[tuple[str, Any]]:
    """Return an object's named attributes, without torch's and TE's internal ones."""
    found = getattr(owner, "__dict__", None) or {
        key: getattr(owner, key, None) for key in getattr(owner, "__slots__", ())
    }
    if isinstance(owner, nn.Module):
        found = {key: value for key, value in found.items() if key not in BOOKKEEPING}
    if any(kind.__module__.startswith("transformer_engine") for kind in type(owner).__mro__):
        # TE's own caches and workspaces differ under graphs, by design.
        found = {k: v for k, v in found.items() if type(v) is Tensor and not k.startswith("_")}
    return [(f"{name}.{key}", value) for key, value in found.items()]


def unregistered_weights(modules: Modules, parameters: Parameters) -> Parameters:
    """Return the trainable tensors that are attributes, but not registered parameters."""
    known = set(parameters.values())
    return {
        name: value
        for name, value in contents(modules)
        if isinstance(value, Tensor) and value.requires_grad and value.is_leaf
        if value not in known and value.numel()
    }
