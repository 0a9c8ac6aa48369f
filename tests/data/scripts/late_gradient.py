"""After microsoft/dion 108: only the optimizer is captured, and a parameter with no gradient
then is never updated.
"""

import sys

import torch
from torch import nn

FIXED, EAGER = "--fixed" in sys.argv, "--eager" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1)


class GraphedStep:
    def __init__(self, optimizer):
        self.optimizer, self.graph, self.calls, self.known = optimizer, None, 0, 0

    def step(self):
        self.calls += 1
        if FIXED:
            known = sum(p.grad is not None for p in self.optimizer.param_groups[0]["params"])
            if known != self.known:
                self.graph, self.calls, self.known = None, 1, known
        if self.calls < 3:
            return self.optimizer.step()
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.optimizer.step()
        return self.graph.replay()


net = nn.ModuleDict(
    {"trunk": nn.Linear(16, 32), "main": nn.Linear(32, 4), "extra": nn.Linear(32, 4)}
).to(device)
optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2, capturable=True)
stepper = optimizer if EAGER else GraphedStep(optimizer)

for step in range(1, 11):
    x, y = torch.randn(8, 16, device=device), torch.randn(8, 4, device=device)
    hidden = net["trunk"](x).relu()
    loss = nn.functional.mse_loss(net["main"](hidden), y)
    if step >= 6:
        loss = loss + nn.functional.mse_loss(net["extra"](hidden), -y)
    loss.backward()
    stepper.step()
    optimizer.zero_grad(set_to_none=False)
