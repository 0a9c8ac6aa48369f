"""A layer of your own: `gradcheck verify --model examples/own_layer.py:block`."""

from torch import nn
from torch.nn import functional


class GatedBlock(nn.Module):
    def __init__(self, hidden_size, dropout):
        super().__init__()
        self.norm = nn.RMSNorm(hidden_size)
        self.up = nn.Linear(hidden_size, 4 * hidden_size)
        self.down = nn.Linear(2 * hidden_size, hidden_size)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden):
        gate, value = self.up(self.norm(hidden)).chunk(2, dim=-1)
        return hidden + self.dropout(self.down(functional.silu(gate) * value))


def block(spec):
    return GatedBlock(spec.hidden_size, spec.dropout).to(spec.device, spec.dtype)
