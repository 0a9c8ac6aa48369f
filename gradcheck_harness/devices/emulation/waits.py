"""Which operations a GPU cannot capture, because their CUDA kernels wait for the device.

torch's tags cover the operations whose result is needed on the host. The rest wait inside a CUDA
kernel or library, which nothing on the CPU shows. `make operations` holds these rules to a GPU.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

IsHost = Callable[[Any], bool]

_TAGS = ("data_dependent_output", "dynamic_output_shape", "cudagraph_unsafe")
_ALWAYS = {
    # They read an error code back, or iterate until the host sees them converge.
    *("_linalg_check_errors", "cholesky", "linalg_eig", "_linalg_eigvals", "_linalg_eigh"),
    *("linalg_pinv", "linalg_lstsq", "linalg_matrix_exp"),
    # They size their work by the data.
    *("masked_scatter_backward", "_ctc_loss", "_to_sparse", "_to_sparse_csr", "_to_sparse_csc"),
}
_FORMULAS_THAT_LOOK_FOR_ZEROS = ("CumprodBackward", "ProdBackward")
"""Backward formulas that wait on a GPU to look for zeros.

They are listed by name because under a dispatch mode, as here, they take a path with no wait.
"""
_LARGEST_FUSED_MODE = 2048


def _several_matrices(matrices: Tensor) -> bool:
    return matrices.shape[:-2].numel() > 1


def _oblong(matrices: Tensor) -> bool:
    return matrices.shape[-1] != matrices.shape[-2]


_SOMETIMES: dict[str, Callable[..., object]] = {
    # These shapes go to MAGMA, which synchronises.
    "linalg_lu_factor_ex": lambda matrices, *_, **__: _oblong(matrices),
    "linalg_lu": lambda matrices, *_, **__: _oblong(matrices),
    "cholesky_solve": lambda right, *_, **__: _several_matrices(right),
    "cholesky_inverse": lambda matrices, *_, **__: _several_matrices(matrices),
    # These check or measure their operands first.
    "_linalg_svd": lambda matrices, *_, **__: matrices.numel(),
    "histc": lambda _, bins=100, min=0, max=0, **__: min == max,
    "normal": lambda _, std=1.0, *__, **___: isinstance(std, Tensor),
    "segment_reduce": lambda *_, lengths=None, unsafe=False, **__: (
        lengths is not None and not unsafe
    ),
    "mode": lambda x, dim=-1, *_, **__: x.dim() and x.shape[dim] > _LARGEST_FUSED_MODE,
}
_TAKE_VALUE_ON_HOST = ("masked_fill", "index_fill")
_INDEXING = ("index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put")


def waits(func: Any, args: Any, kwargs: Any, is_host: IsHost) -> bool:
    """Return whether this call would make the host wait for the device on a GPU."""
    name = func.overloadpacket.__name__.removesuffix("_")
    if name in _INDEXING:
        return _indexing_waits(args, is_host)
    if name in _TAKE_VALUE_ON_HOST:
        return isinstance(args[-1], Tensor) and not is_host(args[-1])
    node = torch._C._current_autograd_node()
    if name in _ALWAYS or (node and node.name().startswith(_FORMULAS_THAT_LOOK_FOR_ZEROS)):
        return True
    if name in _SOMETIMES:
        return bool(_SOMETIMES[name](*args, **kwargs))
    return kwargs.get("output_size") is None and _is_tagged(func)


@cache
def _is_tagged(func: Any) -> bool:
    return any(tag.name in _TAGS for tag in func.tags)


def _indexing_waits(args: Any, is_host: IsHost) -> bool:
    indices = [index for index in args[1] if index is not None]
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    value, accumulates = args[2] if args[2:] else None, any(args[3:4])
    if len(masks) == len(indices) == 1 and value is not None and not accumulates:
        in_backward = torch._C._current_autograd_node() is not None
        if value.numel() == 1 and (is_host(value) or in_backward):
            return is_host(masks[0])  # this becomes a masked_fill
    return bool(masks) or any(map(is_host, (*indices, value)))


def takes_host_scalars(func: Any) -> bool:
    """Return whether the kernel takes a host tensor of no dimensions by value, with no copy."""
    name = func.overloadpacket.__name__.removesuffix("_")
    by_value = name in ("fill", *_TAKE_VALUE_ON_HOST, *_INDEXING) or name.startswith("_foreach")
    return (
        by_value
        or (name != "where" and torch.Tag.pointwise in func.tags)
        or name.endswith("_backward")
    )


def depends_on_the_gpu(func: Any) -> bool:
    """Return whether capturing this operation depends on details that only a GPU run shows."""
    name = func.overloadpacket.__name__.lstrip("_")
    factorises = name.startswith(
        ("linalg", "lu_", "cholesky", "geqrf", "ormqr", "triangular_solve")
    )
    return func.namespace != "aten" or (factorises and not name.endswith(("norm", "cross")))
