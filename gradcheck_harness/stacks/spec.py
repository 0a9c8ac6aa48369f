"""What a layer factory is told."""

from dataclasses import dataclass

import torch

from ..cases.case import Case

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """The layer to build. Later releases may add fields."""

    index: int
    """The layer's place in the whole stack, from 0."""
    chunk: int
    """The chunk that holds it, from 0."""
    hidden_size: int
    heads: int
    seq_len: int
    batch_size: int
    dtype: torch.dtype
    device: torch.device
    bias: bool
    dropout: float
    fuse_wgrad_accumulation: bool
    """For the TE argument of this name. Each parameter is given a `main_grad` afterwards."""
    delay_wgrad_compute: bool
    """For the TE argument of this name."""


def layer_specs(case: Case, dtype: torch.dtype, device: torch.device) -> list[LayerSpec]:
    chunks = [chunk for chunk, count in enumerate(case.layers_per_chunk) for _ in range(count)]
    return [
        LayerSpec(
            index=index,
            chunk=chunk,
            hidden_size=case.hidden_size,
            heads=case.heads,
            seq_len=case.seq_len,
            batch_size=case.batch_size,
            dtype=dtype,
            device=device,
            bias=case.bias,
            dropout=case.dropout,
            fuse_wgrad_accumulation=case.fused_accumulation,
            delay_wgrad_compute=case.delay_wgrad != "none",
        )
        for index, chunk in enumerate(chunks)
    ]
