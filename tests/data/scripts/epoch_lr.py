"""FAULT: float lr in a captured step, StepLR stepped per epoch (50 steps). Fine-tuning rate."""

import sys

import torch
from stepgraph import Graphed
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.ReLU(), nn.Linear(16, 1, bias=False))
opt = torch.optim.AdamW(model.parameters(), 2e-5, capturable=True)
sched = torch.optim.lr_scheduler.StepLR(opt, 1, 0.1)


def update(x):
    opt.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    opt.step()


update = Graphed(update, "--eager" not in sys.argv)
for _epoch in range(2):
    for _i in range(50):
        update(torch.randn(4, 8))
    sched.step()
