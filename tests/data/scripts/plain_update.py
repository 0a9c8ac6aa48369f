"""Healthy: the only optimizer is a plain class."""

import torch
from torch import nn


class Opt:
    def __init__(s, ps):
        s.ps = list(ps)

    @torch.no_grad()
    def step(s):
        for p in s.ps:
            p.sub_(p.grad.sign(), alpha=0.01)
            p.grad = None


model = torch.cuda.make_graphed_callables(nn.Linear(8, 1), (torch.randn(4, 8),))
opt = Opt(model.parameters())
for _i in range(5):
    model(torch.randn(4, 8)).square().mean().backward()
    opt.step()
