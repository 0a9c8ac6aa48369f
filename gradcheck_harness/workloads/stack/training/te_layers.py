"""The built-in models, made of Transformer Engine's modules.

TE is imported inside each function, so that a reproducer can be cut from this file on a machine
where TE does not load.
"""

from typing import Any

import torch
from torch import Tensor

from .setup import Setup


def build(case: Setup) -> Any:
    """Build one of TE's layers."""
    import transformer_engine.pytorch as te

    size = case.hidden_size
    if case.model == "ops":
        norm = te.ops.LayerNorm(size, dtype=case.torch_dtype)
        up, down = linear_op(case, size, 4 * size), linear_op(case, 4 * size, size)
        return te.ops.Sequential(norm, up, te.ops.GELU(), down)
    options = {
        "bias": case.bias,
        "params_dtype": case.torch_dtype,
        "init_method": keep_variance,
        **({"fuse_wgrad_accumulation": True} if case.fused_accumulation else {}),
        **({"delay_wgrad_compute": True} if case.delayed else {}),
    }
    if case.model == "linear":
        return te.Linear(size, size, **options)
    if case.model == "grouped":
        return GroupedExperts(te.GroupedLinear(2, size, size, **options), case.expert_splits)
    if case.model == "mlp":
        return te.LayerNormMLP(size, 4 * size, output_layer_init_method=keep_variance, **options)
    return te.TransformerLayer(
        size,
        4 * size,
        case.heads,
        hidden_dropout=case.dropout,
        attention_dropout=case.dropout,
        self_attn_mask_type="causal" if case.mask == "none" else "arbitrary",
        output_layer_init_method=keep_variance,
        fuse_qkv_params=True,
        **options,
    )


def keep_variance(weight: Tensor) -> Tensor:
    """Initialize a weight so that it keeps the signal's scale.

    TE's default of 0.023 shrinks the signal at each small layer, until FP8 rounds it to zero.
    """
    return torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)


def linear_op(case: Setup, inputs: int, outputs: int) -> Any:
    """Build a linear operation of te.ops."""
    import transformer_engine.pytorch as te

    return te.ops.Linear(
        inputs,
        outputs,
        bias=case.bias,
        dtype=case.torch_dtype,
        accumulate_into_main_grad=case.fused_accumulation,
    )


class GroupedExperts(torch.nn.Module):
    """`GroupedLinear` with fixed splits, since a graph cannot follow a router's choices."""

    def __init__(self, experts: torch.nn.Module, splits: list[int]) -> None:
        super().__init__()
        self.experts, self.splits = experts, splits

    def forward(self, hidden: Tensor, **kwargs: Any) -> Any:
        """Apply the experts to the flattened tokens."""
        return self.experts(hidden.flatten(0, 1), self.splits, **kwargs).view(hidden.shape)


def checkpoint(case: Setup, module: torch.nn.Module, *args: Tensor, **kwargs: Any) -> Any:
    """Call the module under TE's reentrant activation checkpoint."""
    import transformer_engine.pytorch as te

    if case.own_model and not any(
        type(part).__module__.startswith("transformer_engine") for part in module.modules()
    ):
        # TE hands plain layers to torch, whose reentrant checkpoint takes no keywords.
        return te.checkpoint(lambda *inputs: module(*inputs, **kwargs), *args, use_reentrant=True)
    return te.checkpoint(module, *args, use_reentrant=True, **kwargs)


def tracked_dropout(case: Setup) -> Any:
    """Return a dropout that draws from a state of TE's RNG tracker."""
    import transformer_engine.pytorch as te

    tracker = te.distributed.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", case.seed + 1)

    def dropout(hidden: Tensor) -> Tensor:
        with tracker.fork():
            return torch.nn.functional.dropout(hidden, 0.1)

    return dropout
