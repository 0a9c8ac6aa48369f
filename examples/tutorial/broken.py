"""The tutorial's training script, in which the graph keeps reading its captured tensor.

docs/tutorial.md finds the bug, and fixed.py corrects it.
"""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
inputs = torch.randn(32, 8, device=device)


def forward_and_backward():
    targets = inputs.sum(dim=1, keepdim=True)
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    return loss.detach()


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
    graph.replay()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
