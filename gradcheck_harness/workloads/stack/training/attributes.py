"""Finding the values that a user's layer keeps besides its registered parameters and buffers."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from .layers import Modules, Parameters

BOOKKEEPING = tuple(vars(nn.Module()))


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
