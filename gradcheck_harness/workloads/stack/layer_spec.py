"""The description of a layer that the user's layer factory receives."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """The sizes and options of the layer to build. Later releases may add fields."""

    index: int
    """The layer's position in the whole stack, counted from 0."""
    chunk: int
    """The chunk that holds the layer, counted from 0."""
    hidden_size: int
    heads: int
    seq_len: int
    batch_size: int
    dtype: torch.dtype
    device: torch.device
    bias: bool
    dropout: float
    fuse_wgrad_accumulation: bool
    """Pass this to TE's argument of the same name. The harness adds each `main_grad` later."""
    delay_wgrad_compute: bool
    """Pass this to TE's argument of the same name."""
