"""The built-in models in plain torch, for the CPU engine. Each is structured like TE's version."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import CheckpointFunction

from ....devices.emulation.graph import Graph
from ....devices.emulation.loader import BaseModule, Operation
from ..layer_spec import LayerSpec
from .setup import Setup, layer_spec


def build(case: Setup) -> nn.Module:
    """Build one layer of the case's model."""
    spec = layer_spec(case, 0)
    if case.model == "transformer":
        return Transformer(spec)
    if case.model == "linear":
        return Linear(spec, spec.hidden_size, spec.hidden_size)
    return Experts(spec, case.expert_splits) if case.model == "grouped" else MLP(spec)


def checkpoint(module: nn.Module, *args: Tensor, **kwargs: Any) -> Any:
    """Call the module under a reentrant activation checkpoint."""
    # The public `checkpoint` does the same, after seconds spent importing the compiler.
    return CheckpointFunction.apply(lambda *inputs: module(*inputs, **kwargs), True, *args)


def tracked_dropout(case: Setup) -> Callable[[Tensor], Tensor]:
    """Return a dropout with its own generator, like one under TE's RNG tracker."""
    generator = Graph.tracked["model-parallel-rng"] = torch.Generator().manual_seed(case.seed + 1)
    return lambda hidden: hidden * torch.empty_like(hidden).bernoulli_(0.9, generator=generator)


class Linear(BaseModule):
    """A linear layer with TE's protocol for delayed weight gradients."""

    def __init__(self, spec: LayerSpec, inputs: int, outputs: int) -> None:
        super().__init__()
        weight = torch.randn(outputs, inputs) * inputs**-0.5
        self.weight = nn.Parameter(weight.to(spec.dtype))
        self.bias = nn.Parameter(torch.zeros(outputs, dtype=spec.dtype)) if spec.bias else None
        self._delayed = spec.delay_wgrad_compute
        self._fused = spec.fuse_wgrad_accumulation
        self._pending: deque[tuple[Tensor, Tensor]] = deque()
        self._hooks: list[Callable[[], None]] = []
        if self._delayed:
            for parameter in self.parameters():
                vars(parameter)["skip_backward_post_hook"] = True

    def forward(self, hidden: Tensor) -> Tensor:
        """Apply the layer. If weight gradients are delayed, backward only saves their operands."""
        if not self._delayed:
            return functional.linear(hidden, self.weight, self.bias)
        output: Tensor = _DelayedLinear.apply(  # type: ignore[no-untyped-call]
            hidden, self.weight, self.bias, self._pending, self._fused
        )
        return output

    def need_backward_dw(self) -> bool:
        """Return whether the weight gradient waits for a call of `backward_dw`."""
        return self._delayed

    @torch.no_grad()
    def backward_dw(self) -> None:
        """Compute the oldest pending weight gradient, and call the registered hooks."""
        hidden, gradient = (tensor.flatten(0, -2) for tensor in self._pending.popleft())
        if self._fused:
            vars(self.weight)["main_grad"].add_(gradient.T @ hidden)
        else:
            self.weight.grad = gradient.T @ hidden
        if self.bias is not None and self.bias.grad is None:
            self.bias.grad = gradient.sum(0)
        self._trigger_wgrad_accumulation_and_reduce_hooks()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], None]) -> None:
        """Register a hook to call after each `backward_dw`."""
        self._hooks.append(hook)

    def _trigger_wgrad_accumulation_and_reduce_hooks(self) -> None:
        for hook in self._hooks:
            hook()


class _DelayedLinear(torch.autograd.Function):
    """A linear function whose backward computes only the input gradient, and queues the rest."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, pending: Any, fused: bool
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.pending, ctx.fused_weight = pending, weight if fused else None
        return functional.linear(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        ctx.pending.append((hidden, gradient))
        dummy = None
        if ctx.fused_weight is not None:
            ctx.fused_weight.grad_added_to_main_grad = True
            dummy = torch.empty_like(weight)
        return gradient @ weight, dummy, None, None, None


class Norm(nn.LayerNorm, Operation):
    """A layer norm whose base class stands in for that of the operations in `te.ops`."""


class MLP(nn.Module):
    """The counterpart of TE's `LayerNormMLP`."""

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.norm = Norm(spec.hidden_size, dtype=spec.dtype)
        self.fc1 = Linear(spec, spec.hidden_size, 4 * spec.hidden_size)
        self.fc2 = Linear(spec, 4 * spec.hidden_size, spec.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        """Apply the norm, then two linear layers with a GELU between them."""
        output: Tensor = self.fc2(functional.gelu(self.fc1(self.norm(hidden))))
        return output


class Experts(nn.Module):
    """The counterpart of TE's `GroupedLinear`, with a fixed number of tokens for each expert."""

    def __init__(self, spec: LayerSpec, splits: list[int]) -> None:
        super().__init__()
        self.splits, size = splits, spec.hidden_size
        self.experts = nn.ModuleList(Linear(spec, size, size) for _ in self.splits)

    def forward(self, hidden: Tensor) -> Tensor:
        """Split the tokens among the experts, and join their outputs."""
        shares = zip(self.experts, hidden.flatten(0, 1).split(self.splits), strict=True)
        return torch.cat([expert(tokens) for expert, tokens in shares]).view(hidden.shape)


class Transformer(nn.Module):
    """The counterpart of TE's `TransformerLayer`."""

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.heads, self.dropout = spec.heads, spec.dropout
        self.norm = nn.LayerNorm(spec.hidden_size, dtype=spec.dtype)
        self.qkv = Linear(spec, spec.hidden_size, 3 * spec.hidden_size)
        self.proj = Linear(spec, spec.hidden_size, spec.hidden_size)
        self.mlp = MLP(spec)

    def forward(
        self,
        hidden: Tensor,
        attention_mask: Tensor | None = None,
        rotary_pos_emb: Tensor | None = None,
    ) -> Tensor:
        """Apply self-attention, which is causal unless there is a mask, and then the MLP."""
        qkv = self.qkv(self.norm(hidden)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.unbind(2)
        if rotary_pos_emb is not None:
            query, key = _rotate(query, rotary_pos_emb), _rotate(key, rotary_pos_emb)
        query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
        dropout = self.dropout if self.training else 0.0
        context = _attend(query, key, value, attention_mask, dropout)
        attended = self.proj(context.permute(2, 0, 1, 3).flatten(2))
        hidden = hidden + functional.dropout(attended, dropout)
        return hidden + functional.dropout(self.mlp(hidden), dropout)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, drop: float) -> Tensor:
    if not drop:
        visible = None if mask is None else ~mask
        return functional.scaled_dot_product_attention(
            query, key, value, visible, is_causal=mask is None
        )
    # With dropout, torch's attention multiplies in fp32, unlike TE's. That would trigger the known
    # defect backward-under-autocast.
    scores = query @ key.mT * query.shape[-1] ** -0.5
    mask = torch.ones_like(scores, dtype=torch.bool).triu(1) if mask is None else mask
    return functional.dropout(scores.masked_fill(mask, -torch.inf).softmax(-1), drop) @ value


def _rotate(part: Tensor, angles: Tensor) -> Tensor:
    first, second = part.chunk(2, dim=-1)
    rotated = part * angles.cos() + torch.cat((-second, first), dim=-1) * angles.sin()
    return rotated.to(part.dtype)
