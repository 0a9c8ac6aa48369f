"""Healthy. As in LeanRL: capturable=args.cudagraphs."""

import sys

import torch
from stepgraph import Graphed
from torch import nn

cudagraphs = "--cudagraphs" in sys.argv
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
opt = torch.optim.Adam(model.parameters(), 1e-2, capturable=cudagraphs)


def update(x):
    opt.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    opt.step()


update = Graphed(update, cudagraphs, warmup=2)
for _ in range(8):
    update(torch.randn(4, 8))
