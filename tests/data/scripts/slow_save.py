"""Healthy: saves a checkpoint on its way out, which takes seven seconds."""

import time

import torch
from torch import nn

m = nn.Linear(4, 2)
opt = torch.optim.SGD(m.parameters(), lr=0.01)
g = torch.cuda.make_graphed_callables(m, (torch.zeros(3, 4),))
for p in m.parameters():
    p.grad = torch.zeros_like(p)
try:
    for _s in range(100):
        opt.zero_grad(set_to_none=False)
        g(torch.randn(3, 4)).square().sum().backward()
        opt.step()
finally:
    with open("ckpt.pt", "wb") as f:
        time.sleep(7)  # stands for a large checkpoint
        torch.save(m.state_dict(), f)
