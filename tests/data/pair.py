"""A second workload: a pipeline of two ranks, one weight each, that talk over gloo."""

import os
from types import SimpleNamespace

import torch
from torch import distributed

from gradcheck_harness.judge.trainer import Loop


class Pair(Loop):
    """`PAIR_FAULT` holds code that each rank runs after its backward."""

    def ranks(self, case):
        return 2

    def train(self, case, source, graphs, recorder):
        rank, options = recorder.rank, {"device": self.engine.device, "dtype": torch.float32}
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        address = os.environ["GRADCHECK_RENDEZVOUS"]
        distributed.init_process_group("gloo", address, rank=rank, world_size=2)
        torch.manual_seed(case.seed + rank)
        layer = torch.nn.Linear(8, 8, bias=False, **options)
        if graphs:
            sample = torch.zeros(4, 8, **options, requires_grad=True)
            layer = self.engine.graph_function(source)(layer, (sample,))
        for step in range(1, case.steps + 1):
            hidden = (receive(0) if rank else torch.randn(4, 8)).to(**options).requires_grad_()
            before = self.engine.replays()
            output = layer(hidden)
            recorder.add("output", "output", output)
            if not rank:
                distributed.send(output.detach().cpu(), 1)
            output.backward((torch.randn(4, 8) if rank else receive(1)).to(**options))
            if rank:
                distributed.send(hidden.grad.cpu(), 0)
            if graphs:
                recorder.remarks.count_replays("layer", self.engine.replays() - before)
            at = SimpleNamespace(rank=rank, step=step, graphs=graphs, grad=layer.weight.grad)
            exec(os.environ.get("PAIR_FAULT", ""), vars(at))
            recorder.add("weight", "param_grad", layer.weight.grad)
            recorder.end_step()
            layer.weight.data -= layer.weight.grad / 128
            layer.weight.grad = None


def receive(rank):
    distributed.recv(tensor := torch.empty(4, 8), rank)
    return tensor
