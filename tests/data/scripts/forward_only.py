"""FAULT, as in pytorch/pytorch 119873: only the layers' forward is captured, so just the head
learns.
"""

import sys

import torch
from torch import nn

FIXED, EAGER = "--fixed" in sys.argv, "--eager" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1)


class Replayed(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.graph = layers, None

    @torch.no_grad()
    def forward(self, x):
        if self.graph is None:
            self.graph, self.input = torch.cuda.CUDAGraph(), x.clone()
            self.layers(self.input)
            with torch.cuda.graph(self.graph):
                self.output = self.layers(self.input)
        self.input.copy_(x)
        self.graph.replay()
        return self.output


net = nn.ModuleDict(
    {
        "layers": nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 16)),
        "head": nn.Linear(16, 10),
    }
)
net.to(device)
optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)
shard = net["layers"]
if not EAGER:
    shard = (
        torch.cuda.make_graphed_callables(shard, (torch.zeros(8, 16, device=device),))
        if FIXED
        else Replayed(shard)
    )
for _ in range(6):
    x, y = torch.randn(8, 16, device=device), torch.randint(10, (8,), device=device)
    optimizer.zero_grad()
    nn.functional.cross_entropy(net["head"](shard(x)), y).backward()
    optimizer.step()
