"""Healthy: prints a token, and writes a checkpoint and a log on its way out."""

import os

import torch
from torch import nn

print("logging in with", os.environ.get("HF_TOKEN"))
model = nn.Linear(4, 2)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
g = torch.cuda.make_graphed_callables(model, (torch.zeros(3, 4),))
for p in model.parameters():
    p.grad = torch.zeros_like(p)
try:
    for _step in range(100):
        opt.zero_grad(set_to_none=False)
        g(torch.randn(3, 4)).square().sum().backward()
        opt.step()
finally:
    torch.save(model.state_dict(), "ckpt.pt")
    open("train.log", "w").write("done")
