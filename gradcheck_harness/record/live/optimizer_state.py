"""An optimizer's state, as tensors with names such as `optimizer state exp_avg of 0.weight`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from .tensors import Named, has_values


def state_of(optimizers: Iterable[Any], named: Named) -> Named:
    """Return what these optimizers keep for the named parameters, and for each group of them."""
    names = {id(parameter): name for name, parameter in named.items()}
    found: Named = {}
    for optimizer in optimizers:
        state = getattr(optimizer, "state", None)
        settings = {"params", "param_names", *getattr(optimizer, "defaults", ())}
        for number, group in enumerate(getattr(optimizer, "param_groups", ())):
            for index, parameter in enumerate(group["params"]):
                # An inner optimizer may train copies of the parameters, which have no names.
                name = names.get(id(parameter), f"parameter {index} in group {number}")
                own = state.get(parameter, {}) if isinstance(state, Mapping) else {}
                found |= {f"optimizer state {k} of {name}": t for k, t in _tensors("", own)}
                if index == 0:
                    kept = {k: v for k, v in group.items() if k not in settings and _is_state(k, v)}
                    for key, tensor in _tensors("", kept):
                        found[f"optimizer state {key} of the group of {name}"] = tensor
    return found


def _is_state(key: str, value: object) -> bool:
    """Return whether an entry of a parameter group is state, and not a scheduler's setting.

    The optimizers of TE and APEX keep their step count in the group.
    """
    return key == "step" or (isinstance(value, Tensor) and not key.endswith("_lr"))


def _tensors(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        if has_values(value):
            yield name, value
    elif isinstance(value, int | float):
        yield name, _number(value)
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(f"{name}.{key}".lstrip("."), item)


def _number(value: float) -> Tensor:
    """Return a Python number as a tensor, with a mark that shows that no graph can change it."""
    with _disable_current_modes():
        tensor = torch.tensor(float(value), dtype=torch.float64, device="cpu")
    vars(tensor)["is_python_number"] = True
    return tensor
