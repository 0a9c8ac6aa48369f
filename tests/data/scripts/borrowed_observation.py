"""After Motphys/UniLab 799: a rollout keeps the simulator's own output buffer, which its next
step overwrites.
"""

import sys

import torch
from torch import nn

FIXED, EAGER = "--fixed" in sys.argv, "--eager" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1)


class Simulator:
    def __init__(self):
        self.state, self.action = torch.randn(8, 6, device=device), torch.zeros(8, 6, device=device)
        self.graph = None
        if not EAGER:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.observation = self.physics()

    def physics(self):
        self.state.mul_(0.9).add_(self.action)
        return self.state.sin()

    def step(self, action):
        self.action.copy_(action)
        if self.graph is None:
            return self.physics()
        self.graph.replay()
        return self.observation.clone() if FIXED else self.observation


policy = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 6)).to(device)
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
simulator = Simulator()
observation = simulator.step(torch.zeros(8, 6, device=device))

for _ in range(6):
    rows = []
    with torch.no_grad():
        for _ in range(4):
            before, action = (
                observation,
                policy(observation) + 0.3 * torch.randn(8, 6, device=device),
            )
            observation = simulator.step(action)
            rows.append((before.clone(), action, -observation.square().sum(1)))
    seen, done, reward = map(torch.cat, zip(*rows, strict=True))
    optimizer.zero_grad()
    ((done - policy(seen)).square().sum(1) * (reward - reward.mean())).mean().backward()
    optimizer.step()
