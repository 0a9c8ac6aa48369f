"""FAULT: .grad is None before two microbatches."""

import torch
from torch import nn


def train(graphs):
    m = nn.Linear(4, 2)
    opt = torch.optim.SGD(m.parameters(), lr=0.01)
    g = torch.cuda.make_graphed_callables(m, (torch.zeros(3, 4),)) if graphs else m
    for _step in range(4):
        opt.zero_grad()
        for _ in range(2):
            g(torch.randn(3, 4)).square().sum().backward()
        opt.step()


if __name__ == "__main__":
    train(True)
