"""gradcheck run -- python examples/scripts/graphed_callables.py"""

import torch
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

model = torch.cuda.make_graphed_callables(model, (torch.zeros(16, 32, device=device),))
for parameter in model.parameters():
    parameter.grad = torch.zeros_like(parameter)  # or it would become the graph's own buffer

for _ in range(6):
    optimizer.zero_grad(set_to_none=False)
    for _microbatch in range(2):
        inputs, targets = torch.randn(16, 32, device=device), torch.randn(16, 8, device=device)
        nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
