"""FAULT in logging and evaluation only: static outputs are kept without clone, so each mean is
its last batch.
"""

import sys

import torch
import torch.nn.functional as F
from stepgraph import Graphed
from torch import nn

dev = "cuda" if torch.cuda.is_available() else "cpu"
GRAPHS = "--eager" not in sys.argv
torch.manual_seed(1)

model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1)).to(dev)
opt = torch.optim.Adam(model.parameters(), lr=1e-2, capturable=True)


def step(x):
    opt.zero_grad()
    loss = F.mse_loss(model(x), x[:, :1])
    loss.backward()
    opt.step()
    return loss.detach()


@torch.no_grad()
def evaluate(x):
    return F.mse_loss(model(x), x[:, :1])


step, evaluate = Graphed(step, GRAPHS), Graphed(evaluate, GRAPHS)
val = [torch.randn(32, 16, device=dev) * s for s in (4, 3, 2, 1)]
for epoch in range(3):
    losses = [step(torch.randn(32, 16, device=dev)) for _ in range(4)]
    print(
        epoch,
        "train",
        float(torch.stack(losses).mean()),
        "val",
        float(torch.stack([evaluate(v) for v in val]).mean()),
    )
