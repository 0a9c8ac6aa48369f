"""One of two graphed layers never replays."""

import torch
from torch import nn


def train(graphs):
    a, b = nn.Linear(4, 4), nn.Linear(4, 2)
    ps = [*a.parameters(), *b.parameters()]
    opt = torch.optim.SGD(ps, lr=0.01)
    if graphs:
        torch.cuda.make_graphed_callables(a, (torch.zeros(3, 4),))
        torch.cuda.make_graphed_callables(b, (torch.zeros(3, 4, requires_grad=True),))
    b.eval()  # torch now runs b without its graph
    for p in ps:
        p.grad = torch.zeros_like(p)
    for _s in range(4):
        opt.zero_grad(set_to_none=False)
        b(a(torch.randn(3, 4))).square().sum().backward()
        opt.step()


if __name__ == "__main__":
    train(True)
