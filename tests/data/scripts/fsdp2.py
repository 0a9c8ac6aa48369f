"""Healthy: FSDP2 shards the layers around a graphed function. Run it under torchrun."""

import os

import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
distributed.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = distributed.init_device_mesh(device, (distributed.get_world_size(),))
sample = torch.ones(4, 16, device=device, requires_grad=True)
activation = torch.cuda.make_graphed_callables(lambda x: x * x.sigmoid(), (sample,))
layers = nn.ModuleList([nn.Linear(8, 16), nn.Linear(16, 4)]).to(device)
for layer in layers:
    fully_shard(layer, mesh=mesh)
optimizer = torch.optim.AdamW(layers.parameters(), lr=1e-2)
for _ in range(4):
    optimizer.zero_grad()
    loss = layers[1](activation(layers[0](torch.randn(4, 8, device=device)))).square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item())
distributed.destroy_process_group()
