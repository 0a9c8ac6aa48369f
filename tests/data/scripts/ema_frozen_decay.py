"""FAULT in the EMA copy only: its decay warm-up is a Python number, frozen by the capture. The
EMA is the product.
"""

import copy
import sys

import torch
import torch.nn.functional as F
from stepgraph import Graphed
from torch import nn

dev = "cuda" if torch.cuda.is_available() else "cpu"
GRAPHS = "--eager" not in sys.argv
torch.manual_seed(1)

model = nn.Sequential(nn.Linear(16, 32), nn.SiLU(), nn.Linear(32, 16)).to(dev)
ema = copy.deepcopy(model).requires_grad_(False)
opt = torch.optim.AdamW(model.parameters(), lr=1e-2, capturable=True)


def step(x):
    opt.zero_grad()
    F.mse_loss(model(x), x).backward()
    opt.step()
    with torch.no_grad():
        torch._foreach_lerp_(
            list(ema.parameters()), list(model.parameters()), 1 - min(0.999, (1 + n) / (10 + n))
        )


step = Graphed(step, GRAPHS)
for n in range(30):  # noqa: B007 - the step reads it
    step(torch.randn(32, 16, device=dev))
torch.save(ema.state_dict(), "ema.pt")
print("ema lag", float((ema[0].weight - model[0].weight.detach()).norm()))
