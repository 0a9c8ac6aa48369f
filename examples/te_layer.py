"""TE's modules beside plain torch, on a GPU:

gradcheck verify --model examples/te_layer.py:Block --recipe delayed,current --weight-cache
"""

import torch
import transformer_engine.pytorch as te
from torch import nn


class Block(nn.Module):
    def __init__(self, spec):
        super().__init__()
        options = {
            "params_dtype": spec.dtype,
            "fuse_wgrad_accumulation": spec.fuse_wgrad_accumulation,
        }
        self.up = te.LayerNormLinear(spec.hidden_size, 2 * spec.hidden_size, **options)
        self.down = te.Linear(2 * spec.hidden_size, spec.hidden_size, **options)
        self.scale = nn.Parameter(
            torch.ones(spec.hidden_size, device=spec.device, dtype=spec.dtype)
        )

    def forward(self, hidden, is_first_microbatch=None):
        wide = self.up(hidden, is_first_microbatch=is_first_microbatch).relu()
        return hidden + self.scale * self.down(wide, is_first_microbatch=is_first_microbatch)
