"""Healthy: the loader's shuffle is drawn once after make_graphed_callables; the eager command is
the user's own flag, so only the graphed run draws a sample.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

torch.manual_seed(0)
data = torch.randn(32, 8)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
loader = DataLoader(data, 4, shuffle=True)
if "--eager" not in sys.argv:
    model = torch.cuda.make_graphed_callables(model, (next(iter(loader)),))
opt = torch.optim.SGD(model.parameters(), 0.05)
for x in loader:
    opt.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    opt.step()
