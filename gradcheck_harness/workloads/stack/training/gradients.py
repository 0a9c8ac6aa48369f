"""Accumulating the parameters' gradients in the way that the case asks for, and applying them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ....record.recorder import dense
from .setup import Setup

# This is the spacing of bf16 values at 1.0, so that an update can change even a norm's scale.
LEARNING_RATE = 2**-7


def allocate_gradients(case: Setup, trained: list[Any]) -> None:
    """Allocate the gradient buffers before capture, as a training script does."""
    for parameter in trained:
        if case.grads == "preallocated":
            parameter.grad = torch.zeros_like(parameter)
        elif case.grads == "main_grad":
            wide = torch.promote_types(parameter.dtype, torch.float32)
            parameter.main_grad = torch.zeros_like(parameter, dtype=wide)
            # Replay does not set this flag, so like Megatron we never clear it after capture.
            parameter.grad_added_to_main_grad = False


def install_hooks(case: Setup, layers: list[Any], trained: list[Any]) -> None:
    """Register the hooks that move gradients to main_grad.

    They are registered after the first capture, because Megatron's hooks do nothing during capture.
    """
    if case.grads == "main_grad":
        for parameter in trained:
            if (case.delayed or case.own_model) and (register := delayed_hook(layers, parameter)):
                register(
                    partial(
                        move_unless_idle if case.captures_midway else move_to_main_grad, parameter
                    )
                )
            else:
                parameter.register_post_accumulate_grad_hook(
                    move_unless_idle if case.captures_midway else move_to_main_grad
                )


@contextmanager
def idle_hooks(trained: list[Any]) -> Iterator[None]:
    """Disable the gradient hooks during a capture, as Megatron does."""
    for parameter in trained:
        parameter.hook_is_idle = True
    yield
    for parameter in trained:
        parameter.hook_is_idle = False


def move_unless_idle(parameter: Any) -> None:
    """Move the gradient to main_grad, except during a capture."""
    if not getattr(parameter, "hook_is_idle", False):
        move_to_main_grad(parameter)


def move_to_main_grad(parameter: Any) -> None:
    """Add .grad to main_grad as Megatron does, unless fused accumulation left a dummy there."""
    if parameter.grad is not None and not parameter.grad_added_to_main_grad:
        parameter.main_grad.add_(parameter.grad)
    parameter.grad = None


def delayed_modules(layer: Any) -> list[Any]:
    """Return the layer's modules that delay their weight gradients."""
    return [m for m in layer.modules() if hasattr(m, "need_backward_dw") and m.need_backward_dw()]


def delayed_hook(layers: list[Any], parameter: Any) -> Any:
    """Return the method that registers this parameter's hook, if its gradient is delayed."""
    if getattr(parameter, "skip_backward_post_hook", False):
        owners = [m for x in layers for m in delayed_modules(x) if parameter in set(m.parameters())]
        return owners and getattr(owners[-1], "register_wgrad_accumulation_and_reduce_hooks", None)
    return None


def clear_gradients(case: Setup, trained: list[Any]) -> None:
    """Clear the gradients before a step.

    With `zeroed` and `preallocated`, `update` clears them instead, so that whatever capture left in
    `.grad` shows in the first step.
    """
    if case.grads in ("set_to_none", "main_grad"):
        for parameter in trained:
            parameter.grad = None
    if case.grads == "main_grad" and trained:
        torch._foreach_zero_([parameter.main_grad for parameter in trained])


def gradient_of(case: Setup, parameter: Any) -> Any:
    """Return the tensor in which the parameter's gradient has accumulated."""
    if case.grads == "main_grad" or case.own_model:
        return getattr(parameter, "main_grad", parameter.grad)
    return parameter.grad


@torch.no_grad()
def update(case: Setup, trained: list[Any]) -> None:
    """Take an SGD step. Gradients are clipped to 1, so that deep stacks do not diverge."""
    if moved := [parameter for parameter in trained if gradient_of(case, parameter) is not None]:
        gradients = [gradient_of(case, parameter) for parameter in moved]
        if case.own_model:  # The user's tensors may be complex or sparse.
            for parameter, gradient in zip(moved, gradients, strict=True):
                parameter.add_(clipped_like(parameter, gradient), alpha=-LEARNING_RATE)
        else:
            clipped = torch._foreach_clamp_min(torch._foreach_clamp_max(gradients, 1.0), -1.0)
            torch._foreach_add_(moved, clipped, alpha=-LEARNING_RATE)
        if case.grads in ("zeroed", "preallocated"):
            torch._foreach_zero_(gradients)


def clipped_like(parameter: Any, gradient: Any) -> Any:
    """Clip a gradient, which may be complex or sparse, to a magnitude of 1."""
    whole = dense(gradient)
    clipped = whole.sgn() * whole.abs().clamp(max=1)
    return clipped if parameter.layout == torch.strided else clipped.sparse_mask(parameter)
