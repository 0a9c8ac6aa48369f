"""FAULT: the graphed path has no all-reduce. Ranks come from mp.spawn.

It takes `graphs` or `eager`.
"""

import sys
import tempfile

import torch
from torch import distributed as dist
from torch import nn


def main(rank, store, graphs):
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    model = nn.Linear(8, 4)
    for p in model.parameters():
        dist.broadcast(p.data, 0)
    if graphs:
        model = torch.cuda.make_graphed_callables(model, (torch.zeros(4, 8),))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        batch = torch.randn(4, 8)
        if not step:
            print("rank", rank, "batch", batch[0, 0].item(), flush=True)
        model(batch).square().mean().backward()
        if not graphs:  # the bug
            for p in model.parameters():
                dist.all_reduce(p.grad)
                p.grad /= 2
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    graphs = sys.argv[1] == "graphs"
    torch.multiprocessing.spawn(main, (f"file://{tempfile.mkdtemp()}/s", graphs), nprocs=2)
