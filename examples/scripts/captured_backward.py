"""Forward and backward in one graph, under autocast, and the optimizer outside it.

gradcheck run -- python examples/scripts/captured_backward.py

With --eager, the script trains without the graph.
"""

import sys

import torch
from torch import nn

graphs = "--eager" not in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
inputs, targets = torch.zeros(16, 32, device=device), torch.zeros(16, 8, device=device)


def forward_backward():
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs).float(), targets).backward()


if graphs:
    graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            forward_backward()  # warm-up
        with torch.cuda.graph(graph, stream=side_stream):
            forward_backward()

for _ in range(6):
    inputs.copy_(torch.randn_like(inputs))
    targets.copy_(torch.randn_like(targets))
    if graphs:
        graph.replay()
    else:
        with torch.autocast(device, torch.bfloat16):
            forward_backward()
    optimizer.step()
