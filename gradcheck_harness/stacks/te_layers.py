"""The built-in models, made of Transformer Engine's modules."""

from typing import Any

import torch
import transformer_engine.pytorch as te
from torch import Tensor, nn

from ..cases.case import Case
from .shapes import expert_splits
from .spec import LayerSpec


def build(case: Case, spec: LayerSpec) -> nn.Module:
    hidden = spec.hidden_size
    common: dict[str, Any] = {
        "bias": spec.bias,
        "params_dtype": spec.dtype,
        "init_method": _keep_variance,
        "fuse_wgrad_accumulation": spec.fuse_wgrad_accumulation,
    }
    if spec.delay_wgrad_compute:
        common["delay_wgrad_compute"] = True
    layer: nn.Module
    if case.model == "transformer":
        layer = te.TransformerLayer(
            hidden,
            4 * hidden,
            spec.heads,
            hidden_dropout=spec.dropout,
            attention_dropout=spec.dropout,
            self_attn_mask_type="causal" if case.mask == "none" else "arbitrary",
            output_layer_init_method=_keep_variance,
            fuse_qkv_params=True,
            **common,
        )
    elif case.model == "mlp":
        layer = te.LayerNormMLP(
            hidden, 4 * hidden, output_layer_init_method=_keep_variance, **common
        )
    elif case.model == "linear":
        layer = te.Linear(hidden, hidden, **common)
    elif case.model == "grouped":
        layer = Experts(
            te.GroupedLinear(2, hidden, hidden, **common),
            expert_splits(spec.seq_len * spec.batch_size),
        )
    else:
        layer = _fusible_ops(spec)
    return layer


def _keep_variance(weight: Tensor) -> Tensor:
    # TE's default of 0.023 shrinks the signal at each small layer, until FP8 rounds it to zero.
    return nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)


def _fusible_ops(spec: LayerSpec) -> nn.Module:
    def linear(inputs: int, outputs: int) -> nn.Module:
        op: nn.Module = te.ops.Linear(
            inputs,
            outputs,
            bias=spec.bias,
            dtype=spec.dtype,
            accumulate_into_main_grad=spec.fuse_wgrad_accumulation,
        )
        return op

    hidden = spec.hidden_size
    sequence: nn.Module = te.ops.Sequential(
        te.ops.LayerNorm(hidden, dtype=spec.dtype),
        linear(hidden, 4 * hidden),
        te.ops.GELU(),
        linear(4 * hidden, hidden),
    )
    return sequence


class Experts(nn.Module):
    """`GroupedLinear` with fixed splits, since a graph cannot follow a router's choices."""

    def __init__(self, experts: nn.Module, splits: list[int]) -> None:
        super().__init__()
        self.experts = experts
        self.splits = splits

    def forward(self, hidden: Tensor, **kwargs: Any) -> Tensor:
        tokens = torch.flatten(hidden, 0, 1)
        output: Tensor = self.experts(tokens, self.splits, **kwargs)
        return output.view(hidden.shape)
