"""Healthy: model and optimizer.step both under torch.compile(reduce-overhead), tensor lr with a
schedule.
"""

import torch
import torch.nn.functional as F
from torch import nn

dev = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1)
net = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).to(dev)
model = torch.compile(net, mode="reduce-overhead")
opt = torch.optim.AdamW(net.parameters(), lr=torch.tensor(1e-2, device=dev), capturable=True)


@torch.compile(mode="reduce-overhead")
def opt_step():
    opt.step()


for i in range(8):
    torch.compiler.cudagraph_mark_step_begin()
    opt.param_groups[0]["lr"].fill_(1e-2 * (1 - i / 8))
    x = torch.randn(32, 16, device=dev)
    loss = F.mse_loss(model(x), x[:, :4])
    loss.backward()
    opt_step()
    opt.zero_grad()
    print(i, float(loss.detach()))
