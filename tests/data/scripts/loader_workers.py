"""Healthy: a DataLoader with a worker, over three epochs. Takes `callables` or `compile`."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).cuda()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
if sys.argv[1] == "compile":
    net = torch.compile(net, mode="reduce-overhead")
else:
    net = torch.cuda.make_graphed_callables(net, (torch.zeros(16, 16, device="cuda"),))
loader = DataLoader(TensorDataset(torch.randn(64, 16), torch.randn(64, 4)), 16, num_workers=1)
for _epoch in range(3):
    for x, y in loader:
        opt.zero_grad()
        nn.functional.mse_loss(net(x.cuda()), y.cuda()).backward()
        opt.step()
