"""Healthy; refuses to reuse its output folder."""

import os

import torch
from torch import nn

os.makedirs("runs/exp1")
model = torch.cuda.make_graphed_callables(nn.Linear(8, 1), (torch.randn(4, 8),))
opt = torch.optim.SGD(model.parameters(), 0.05)
for _step in range(5):
    opt.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    opt.step()
