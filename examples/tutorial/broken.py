"""The tutorial's training script, in which the graph keeps reading its captured tensor.

docs/tutorial.md finds the bug, and fixed.py corrects it. Pass --eager to train without the graph.
"""

import sys

import torch
from torch import nn

use_graph = "--eager" not in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
inputs = torch.randn(32, 8, device=device)


def forward_and_backward():
    targets = inputs.sum(dim=1, keepdim=True)
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    return loss.detach()


if use_graph:
    # Warm up on a side stream, as torch requires, and then capture.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        forward_and_backward()
    torch.cuda.synchronize()
    optimizer.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = forward_and_backward()

for step in range(1, 7):
    batch = torch.randn(32, 8, device=device)
    inputs = batch
    if use_graph:
        graph.replay()
    else:
        optimizer.zero_grad()
        loss = forward_and_backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
