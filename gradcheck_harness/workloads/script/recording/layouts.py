"""Giving a callable without graphs the memory layouts that its graph would have.

A graphed callable copies each input into a tensor like its sample, and the gradient of each output
into one like that output. Kernels can round differently for other strides, such as those of the
expanded gradient that `.sum()` passes back. That is no fault of the graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

_Layout = tuple[torch.Size, tuple[int, ...]]


def with_layouts_of_graph(target: Any, sample_args: Any) -> Any:
    """Return the module or function, changed to compute in the layouts that its graph would.

    A module gets hooks, because a new `forward` would be shared with any copy of the module.
    """
    samples = sample_args if isinstance(sample_args, tuple) else (sample_args,)
    layouts = [_layout_of(sample) for sample in samples]
    if not isinstance(target, Module):
        return partial(_call_function, target, layouts)
    target.register_forward_pre_hook(partial(_before_module, target.training, layouts))
    target.register_forward_hook(partial(_after_module, target.training))
    return target


def _call_function(
    function: Callable[..., Any], layouts: list[_Layout | None], *args: Any, **kwargs: Any
) -> Any:
    result = function(*_arguments_in(layouts, args), **kwargs)
    _hook_gradients(result)
    return result


def _before_module(mode: bool, layouts: list[_Layout | None], module: Module, args: Any) -> Any:
    return _arguments_in(layouts, args) if module.training == mode else None


def _after_module(mode: bool, module: Module, _: Any, result: Any) -> None:
    if module.training == mode:
        _hook_gradients(result)


def _arguments_in(layouts: list[_Layout | None], args: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*map(_in_layout, layouts, args), *args[len(layouts) :])


def _hook_gradients(result: Any) -> None:
    for output in tree_leaves(result):
        if (layout := _layout_of(output)) and output.grad_fn:
            output.register_hook(partial(_in_layout, layout))


def _layout_of(value: Any) -> _Layout | None:
    """Return the shape and the strides of a plain tensor whose elements lie side by side."""
    if type(value) is not Tensor or value.layout != torch.strided or value.is_nested:
        return None
    is_dense = torch.empty_like(value, device="meta").stride() == value.stride()
    return (value.shape, value.stride()) if is_dense else None


def _in_layout(layout: _Layout | None, value: Any) -> Any:
    is_plain = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
    if not layout or not is_plain or value.shape != layout[0] or value.stride() == layout[1]:
        return value
    return value.new_empty_strided(*layout).copy_(value)
