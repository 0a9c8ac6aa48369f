"""Converting a program's tensors, of any subclass, to plain tensors that can be digested."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.nn.parameter import is_lazy

from ..recorder import dense

Named = dict[str, Tensor]


def gradient_in(attributes: tuple[str, ...], parameter: Tensor) -> Tensor | None:
    """Return the gradient in the first of these attributes that has one."""
    for name in attributes:
        if (gradient := getattr(parameter, name, None)) is not None:
            return local(gradient)
    return None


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
