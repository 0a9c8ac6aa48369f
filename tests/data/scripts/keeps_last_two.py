"""Healthy: saves to ./out, resumes from it, and deletes all but the last two checkpoints. Takes
the number of epochs.
"""

import glob
import json
import os
import sys

import torch
from torch import nn

epochs = int(sys.argv[1]) if len(sys.argv) > 1 else 6
torch.manual_seed(0)
os.makedirs("out", exist_ok=True)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
opt = torch.optim.SGD(model.parameters(), 0.05)
start = 0
if found := sorted(glob.glob("out/epoch*.pt")):
    c = torch.load(found[-1])
    model.load_state_dict(c["model"])
    start = c["epoch"] + 1
if not os.environ.get("PRETRAIN"):
    model = torch.cuda.make_graphed_callables(model, (torch.randn(4, 8),))
best = 1e9
for epoch in range(start, epochs):
    for _ in range(3):
        x = torch.randn(4, 8)
        opt.zero_grad()
        loss = (model(x) - x[:, :1]).square().mean()
        loss.backward()
        opt.step()
        print(
            json.dumps({"epoch": epoch, "loss": loss.item()}), file=open("out/metrics.jsonl", "a")
        )
    torch.save({"model": model.state_dict(), "epoch": epoch}, f"out/epoch{epoch:03}.pt")
    if loss.item() < best:
        best = loss.item()
        torch.save(model.state_dict(), "out/best.pt")
    for old in sorted(glob.glob("out/epoch*.pt"))[:-2]:
        os.remove(old)
