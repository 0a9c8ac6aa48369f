"""gradcheck run -- torchrun --standalone --nproc-per-node 2 examples/scripts/ddp.py"""

import os

import torch
from torch import distributed, nn

on_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if on_gpu else "gloo")

model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).to(device)
model = torch.cuda.make_graphed_callables(model, (torch.zeros(16, 32, device=device),))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _ in range(6):
    optimizer.zero_grad()
    inputs, targets = torch.randn(16, 32, device=device), torch.randn(16, 8, device=device)
    nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
distributed.destroy_process_group()
