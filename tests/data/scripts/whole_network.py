"""Healthy: the whole-network capture as torch's CUDA notes teach it. It has no flag for running
without graphs.
"""

import torch
import torch.nn.functional as F
from torch import nn

dev = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1)
model = nn.Sequential(nn.Linear(64, 32), nn.Dropout(0.2), nn.Linear(32, 16), nn.Dropout(0.1)).to(
    dev
)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
sx, sy = torch.randn(16, 64, device=dev), torch.randn(16, 16, device=dev)
s = torch.cuda.Stream()
s.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(s):
    for _ in range(3):
        opt.zero_grad(set_to_none=True)
        F.mse_loss(model(sx), sy).backward()
        opt.step()
torch.cuda.current_stream().wait_stream(s)
g = torch.cuda.CUDAGraph()
opt.zero_grad(set_to_none=True)
with torch.cuda.graph(g):
    loss = F.mse_loss(model(sx), sy)
    loss.backward()
    opt.step()
for _ in range(8):
    sx.copy_(torch.rand_like(sx))
    sy.copy_(torch.rand_like(sy))
    g.replay()
print(float(loss.detach()))
