"""After ooples/AiDotNet.Tensors 705: the graph writes gradients on another stream, and the
optimizer does not wait for them.
"""

import sys

import torch
from torch import nn

FIXED, EAGER = "--fixed" in sys.argv, "--eager" in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(1)

width, rows = (
    (1024, 32768) if device == "cuda" else (16, 8)
)  # long enough for the host to get ahead
net = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width)).to(device)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
x = torch.zeros(rows, width, device=device)
graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()


def forward_backward():
    optimizer.zero_grad()
    nn.functional.mse_loss(net(x), x).backward()


for step in range(1, 9):
    x.copy_(torch.randn_like(x))
    if EAGER or step < 3:
        forward_backward()
    else:
        if step == 3:
            with torch.cuda.graph(graph):
                forward_backward()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            graph.replay()
        if FIXED:
            torch.cuda.current_stream().wait_stream(side)
    optimizer.step()
torch.cuda.synchronize()
