"""FAULT: GradScaler's unscale_ is captured, so after a replay scaler.step unscales again."""

import sys

import torch
import torch.nn.functional as F
from torch import nn

dev = "cuda" if torch.cuda.is_available() else "cpu"
GRAPHS = "--eager" not in sys.argv
torch.manual_seed(1)
CLIP = 1.0
model = nn.Sequential(nn.Linear(16, 64), nn.SiLU(), nn.Linear(64, 4)).to(dev)
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
sched = torch.optim.lr_scheduler.LambdaLR(opt, lambda s: 0.95**s)
scaler = torch.amp.GradScaler(dev, init_scale=1024.0)
x, y = torch.zeros(32, 16, device=dev), torch.zeros(32, 4, device=dev)


def fwd_bwd():
    with torch.autocast(dev, dtype=torch.float16):
        loss = F.mse_loss(model(x), y)
    scaler.scale(loss).backward()
    if CLIP is not None:
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
    return loss.detach()


side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
for it in range(16):
    x.copy_(torch.randn(32, 16))
    y.copy_(x[:, :4].sin())
    if not GRAPHS:
        opt.zero_grad()
        loss = fwd_bwd()
    elif it < 11:
        side.wait_stream(torch.cuda.current_stream())
        opt.zero_grad()
        with torch.cuda.stream(side):
            loss = fwd_bwd()
        torch.cuda.current_stream().wait_stream(side)
    else:
        if it == 11:
            opt.zero_grad()
            torch.cuda.synchronize()
            with torch.cuda.graph(graph):
                loss = fwd_bwd()
        graph.replay()
    scaler.step(opt)
    scaler.update()
    sched.step()
    print(it, float(loss), float(model[0].weight.grad.norm()))
