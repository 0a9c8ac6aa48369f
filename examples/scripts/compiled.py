"""gradcheck run -- python examples/scripts/compiled.py [max-autotune]    (needs a GPU)"""

import sys

import torch
from torch import nn

model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 8)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model = torch.compile(model, mode=sys.argv[1] if sys.argv[1:] else "reduce-overhead")

for _ in range(6):
    optimizer.zero_grad()
    inputs, targets = torch.randn(16, 32, device="cuda"), torch.randn(16, 8, device="cuda")
    nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
