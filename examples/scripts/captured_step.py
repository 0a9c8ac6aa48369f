"""The whole step in one graph, with a schedule for the learning rate.

gradcheck run -- python examples/scripts/captured_step.py

With --eager, the script trains without the graph.
"""

import sys

import torch
from torch import nn

graphs = "--eager" not in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).to(device)
rate = torch.tensor(1e-2, device=device)  # a graph would keep a number as it was at capture
optimizer = torch.optim.AdamW(model.parameters(), lr=rate, capturable=True)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=5, gamma=0.5)
inputs, targets = torch.zeros(16, 32, device=device), torch.zeros(16, 8, device=device)
graph = torch.cuda.CUDAGraph()


def train_step():
    optimizer.zero_grad()
    nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()


with torch.cuda.stream(torch.cuda.Stream()):
    torch.cuda.synchronize()
    for step in range(1, 9):
        inputs.copy_(torch.randn_like(inputs))
        targets.copy_(torch.randn_like(targets))
        if graphs and step == 3:  # the steps before it are the warm-up
            with torch.cuda.graph(graph):
                train_step()
        if graphs and step >= 3:
            graph.replay()
        else:
            train_step()
        schedule.step()
