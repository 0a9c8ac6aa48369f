"""FAULT: an optimizer that is a plain class has a momentum warm-up, which the capture freezes.
AdamW trains the rest.
"""

import sys

import torch
import torch.nn.functional as F
from stepgraph import Graphed
from torch import nn

dev = "cuda" if torch.cuda.is_available() else "cpu"
GRAPHS = "--eager" not in sys.argv
torch.manual_seed(1)


class Muon:
    def __init__(s, params):
        s.params = list(params)
        s.momentum = 0.85
        s.buf = [torch.zeros_like(p) for p in s.params]

    @torch.no_grad()
    def step(s):
        for p, b in zip(s.params, s.buf, strict=True):
            b.lerp_(p.grad, 1 - s.momentum)
            X = p.grad.lerp(b, s.momentum)
            X = X / (X.norm() + 1e-7)
            for _ in range(3):
                A = X @ X.T
                X = 3.4445 * X + (-4.775 * A + 2.0315 * A @ A) @ X
            p.add_(X, alpha=-0.02)


model = nn.Sequential(
    nn.Embedding(64, 32), nn.Linear(32, 32, bias=False), nn.ReLU(), nn.Linear(32, 64)
).to(dev)
muon = Muon(model[1].parameters())
adam = torch.optim.AdamW([*model[0].parameters(), *model[3].parameters()], lr=1e-2, capturable=True)


def step(tok):
    model.zero_grad()
    loss = F.cross_entropy(model(tok), tok.roll(1))
    loss.backward()
    adam.step()
    muon.step()
    return loss.detach()


step = Graphed(step, GRAPHS)
for i in range(10):
    muon.momentum = 0.85 + 0.01 * i
    loss = step(torch.randint(64, (32,), device=dev))
print(float(loss))
