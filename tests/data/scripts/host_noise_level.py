"""After baidu-baige/LoongForge 49: a flow model's noise level is drawn on the host within the
captured iteration.
"""

import sys

import torch
from torch import nn

FIXED, EAGER = "--fixed" in sys.argv, "--eager" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1)

net = nn.Sequential(nn.Linear(8, 32), nn.SiLU(), nn.Linear(32, 8)).to(device)
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
levels = torch.distributions.Beta(1.5, 1.0, validate_args=False)
actions, level = torch.zeros(16, 8, device=device), torch.zeros((), device=device)
graph = torch.cuda.CUDAGraph()


def forward_backward():
    t = level if FIXED else float(levels.sample())
    noise = torch.randn_like(actions)
    nn.functional.mse_loss(net((1 - t) * noise + t * actions), actions - noise).backward()


for step in range(1, 9):
    actions.copy_(torch.randn_like(actions))
    if FIXED:
        level.fill_(float(levels.sample()))
    if EAGER or step <= 3:
        optimizer.zero_grad()
    if EAGER or step < 3:
        forward_backward()
    else:
        if step == 3:
            with torch.cuda.graph(graph):
                forward_backward()
        graph.replay()
    optimizer.step()
