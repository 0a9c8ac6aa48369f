"""FAULT: the generator never advances, so every replay has one dropout mask. Takes `graphs` or
`eager`.
"""

import sys

import torch

graphs = sys.argv[1] == "graphs"
torch.manual_seed(0)
m = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Dropout(0.5), torch.nn.Linear(16, 16))
opt = torch.optim.SGD(m.parameters(), lr=0.1)
x = torch.ones(4, 16)
for p in m.parameters():
    p.grad = torch.zeros_like(p)
if graphs:
    g = torch.cuda.CUDAGraph()
    with torch.cuda.graph(g):
        h = m[1](m[0](x))
        m[2](h).square().mean().backward()
for step in range(6):
    opt.zero_grad(set_to_none=False)
    if graphs:
        with torch.random.fork_rng(devices=[]):  # BUG: the generator never advances
            g.replay()
    else:
        h = m[1](m[0](x))
        m[2](h).square().mean().backward()
    print(step, "".join(str(int(v)) for v in (h[0] != 0)))
    opt.step()
