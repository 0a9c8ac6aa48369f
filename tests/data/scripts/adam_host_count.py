"""After pytorch/pytorch 76368: Adam counts its steps on the host, so a graph keeps one bias
correction.
"""

import sys

import torch
from torch import nn

FIXED, EAGER = "--fixed" in sys.argv, "--eager" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1)


class PlainAdam(torch.optim.Optimizer):
    """Stands for torch's Adam before it had `capturable`; today's refuses to be captured so."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1e-2})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    count = torch.zeros((), device=device) if FIXED else 0
                    state.update(count=count, mean=torch.zeros_like(p), square=torch.zeros_like(p))
                state["count"] += 1
                state["mean"].lerp_(p.grad, 0.1)
                state["square"].lerp_(p.grad * p.grad, 0.001)
                mean = state["mean"] / (1 - 0.9 ** state["count"])
                square = state["square"] / (1 - 0.999 ** state["count"])
                p.sub_(group["lr"] * mean / (square.sqrt() + 1e-8))


net = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).to(device)
optimizer = PlainAdam(net.parameters())
x, y = torch.zeros(8, 16, device=device), torch.zeros(8, 4, device=device)
graph = torch.cuda.CUDAGraph()


def train():
    optimizer.zero_grad()
    nn.functional.mse_loss(net(x), y).backward()
    optimizer.step()


for step in range(1, 9):
    x.copy_(torch.randn_like(x))
    y.copy_(torch.randn_like(y))
    if EAGER or step < 3:
        train()
        continue
    if step == 3:
        with torch.cuda.graph(graph):
            train()
    graph.replay()
