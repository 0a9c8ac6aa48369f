"""Where parameter gradients accumulate, and the update that follows."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..cases.case import Case
from ..stacks.stack import Stack

# One unit in the last place of a bf16 weight at 1.0, so that even a norm's scale moves.
LEARNING_RATE = 2**-7


class Gradients:
    """Made before capture, as a training script allocates its buffers before it captures."""

    def __init__(self, case: Case, stack: Stack) -> None:
        self._mode, self._stack = case.grads, stack
        self._trained: dict[str, Any] = {
            name: parameter
            for name, parameter in stack.parameters.items()
            if parameter.requires_grad
        }
        self._hook_calls: Counter[str] = Counter()
        for parameter in self._trained.values():
            if self._mode == "preallocated":
                parameter.grad = torch.zeros_like(parameter)
            elif self._mode == "main_grad":
                wide = torch.promote_types(parameter.dtype, torch.float32)
                parameter.main_grad = torch.zeros_like(parameter, dtype=wide)
                # Never cleared: replay does not set it, so Megatron leaves it as capture left it.
                parameter.grad_added_to_main_grad = False

    def install_hooks(self) -> None:
        """Call after capture, during which Megatron's hooks are idle."""
        delaying = {
            id(parameter): module
            for layer in self._stack.layers
            for module in layer.delayed_modules()
            for parameter in module.parameters()
            if getattr(parameter, "skip_backward_post_hook", False)
            and hasattr(module, "register_wgrad_accumulation_and_reduce_hooks")
        }
        for name, parameter in self._trained.items():
            if module := delaying.get(id(parameter)):
                register = module.register_wgrad_accumulation_and_reduce_hooks
                register(partial(self._count, name, parameter))
                if self._mode == "main_grad":
                    register(partial(_move_to_main_grad, parameter))
            else:
                parameter.register_hook(partial(self._count, name))
                if self._mode == "main_grad":
                    parameter.register_post_accumulate_grad_hook(_move_to_main_grad)

    def _count(self, name: str, delivered: Tensor | None) -> None:
        # Autograd also calls hooks for a gradient of None, which TE rightly leaves out of a graph.
        self._hook_calls[name] += delivered is not None

    def begin_step(self) -> None:
        self._hook_calls.clear()
        # `zeroed` and `preallocated` clear after the update instead, so that whatever capture
        # left in `.grad` shows in their first step.
        if self._mode in ("set_to_none", "main_grad"):
            for parameter in self._trained.values():
                parameter.grad = None
        if self._mode == "main_grad" and self._trained:
            torch._foreach_zero_([parameter.main_grad for parameter in self._trained.values()])

    def read(self, name: str) -> Tensor | None:
        parameter = self._stack.parameters[name]
        gradient: Tensor | None = getattr(parameter, "main_grad", parameter.grad)
        return gradient

    def hook_calls(self) -> dict[str, list[int]]:
        """Return, for each layer, how often each parameter's hook fired in this step."""
        calls: dict[str, list[int]] = {}
        for name, layer in self._stack.owners.items():
            calls.setdefault(layer.name, []).append(self._hook_calls[name])
        return calls

    @torch.no_grad()
    def update(self) -> None:
        """Take an SGD step with gradients clipped to ±1, which no depth of stack blows up."""
        present = {n: g for n in self._trained if (g := self.read(n)) is not None}
        if not present:
            return
        gradients = list(present.values())
        clipped = torch._foreach_clamp_max(gradients, 1.0)
        torch._foreach_clamp_min_(clipped, -1.0)
        torch._foreach_add_(
            [self._trained[name] for name in present], clipped, alpha=-LEARNING_RATE
        )
        if self._mode in ("zeroed", "preallocated"):
            torch._foreach_zero_(gradients)


def _move_to_main_grad(parameter: Any) -> None:
    """Megatron's hook. After fused accumulation `.grad` is only a dummy."""
    if parameter.grad is not None and not parameter.grad_added_to_main_grad:
        parameter.main_grad.add_(parameter.grad)
    parameter.grad = None
