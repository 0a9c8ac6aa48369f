"""A program's tensors and its optimizers' state, as plain tensors that can be digested."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import _disable_current_modes

from ..recorder import dense

Named = dict[str, Tensor]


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


def gradient_in(attributes: tuple[str, ...], parameter: Tensor) -> Tensor | None:
    """Return the gradient in the first of these attributes that has one."""
    for name in attributes:
        if (gradient := getattr(parameter, name, None)) is not None:
            return local(gradient)
    return None


def autocast_types() -> dict[str, torch.dtype]:
    """Return the type that autocast casts to, for each device on which it is enabled now."""
    devices = filter(torch.is_autocast_enabled, ("cuda", "cpu"))
    return {device: torch.get_autocast_dtype(device) for device in devices}


def unwrapped(tensor: Tensor) -> Tensor:
    """Return the script's own tensor behind the wrappers of `torch.func`."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def local(given: Any) -> Tensor:
    """Return this rank's values as a plain tensor."""
    tensor: Any = unwrapped(getattr(given, "_local_tensor", given)).detach()  # Unwraps a DTensor.
    kind = type(tensor)
    if hasattr(kind, "split_into_quantized_tensors"):
        return _ungrouped(tensor)
    if tensor.is_quantized or kind.dequantize is not Tensor.dequantize:
        tensor = tensor.dequantize()
    elif hasattr(kind, "__tensor_flatten__"):
        parts = [local(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        as_bytes = (part.contiguous().flatten().view(torch.uint8) for part in parts)
        tensor = parts[0] if len(parts) == 1 else torch.cat(list(as_bytes))
    elif kind is not Tensor and kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        tensor = tensor.as_subclass(Tensor)
    plain: Tensor = tensor if tensor.layout == torch.strided else dense(tensor)
    return plain


def _ungrouped(grouped: Any) -> Tensor:
    """Return the concatenated members of TE's `GroupedTensor`, which cannot be reshaped."""
    if grouped.quantizer is None:
        return local(grouped.rowwise_data)
    members = grouped.quantized_tensors or grouped.split_into_quantized_tensors()
    return torch.cat([member.dequantize().flatten() for member in members])


def has_values(tensor: Tensor) -> bool:
    """Return False for an empty or meta tensor, a lazy parameter, and one that FSDP has freed."""
    if is_lazy(tensor) or tensor.is_meta or not tensor.numel():
        return False
    return not _is_plain(tensor) or address(tensor) != 0


def address(given: Any) -> int:
    """Return a number that changes when the tensor is given other memory, and is 0 for none."""
    tensor = getattr(given, "_local_tensor", given)
    if not _is_plain(tensor):
        return id(tensor)
    try:
        start = tensor.untyped_storage().data_ptr()
    except RuntimeError:  # It is an output of a compiled graph that has run again since.
        return 0
    return int(start and start + tensor.storage_offset() * tensor.itemsize)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and type(tensor) in (Tensor, torch.nn.Parameter)
