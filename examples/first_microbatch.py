"""A wrapper that tracks the first microbatch itself, as Megatron's linear layers do.

configs/upstream-reports.toml uses it.
"""

import transformer_engine.pytorch as te
from torch import nn


class Wrapper(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.linear = te.Linear(
            spec.hidden_size,
            spec.hidden_size,
            bias=False,
            params_dtype=spec.dtype,
            fuse_wgrad_accumulation=spec.fuse_wgrad_accumulation,
        )
        self.is_first_microbatch = True

    def forward(self, hidden):
        first, self.is_first_microbatch = self.is_first_microbatch, False
        return self.linear(hidden, is_first_microbatch=first)
