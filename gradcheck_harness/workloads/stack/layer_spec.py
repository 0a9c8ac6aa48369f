"""What a layer factory is told."""

from dataclasses import dataclass

import torch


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
