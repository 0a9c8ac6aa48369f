"""FAULT: a loss weight annealed in Python is frozen by the capture."""

import sys

import torch
from stepgraph import Graphed
from torch import nn

torch.manual_seed(0)
enc, dec = nn.Linear(8, 4), nn.Linear(4, 8)
opt = torch.optim.Adam([*enc.parameters(), *dec.parameters()], 1e-2, capturable=True)


def update(x):
    z = enc(x)
    opt.zero_grad()
    ((dec(z) - x).square().mean() + beta * z.square().mean()).backward()
    opt.step()


update = Graphed(update, "--eager" not in sys.argv)
for i in range(8):
    beta = min(1.0, i / 10)
    update(torch.randn(4, 8))
