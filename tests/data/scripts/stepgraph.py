"""The usual helper: warm up on real batches on a side stream, then capture and replay."""

import torch


class Graphed:
    def __init__(self, fn, enabled, warmup=3):
        self.fn, self.enabled, self.warmup, self.n, self.graph = fn, enabled, warmup, 0, None
        self.stream = torch.cuda.Stream()

    def __call__(self, *args):
        self.n += 1
        if not self.enabled:
            return self.fn(*args)
        if self.n <= self.warmup:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                out = self.fn(*args)
            torch.cuda.current_stream().wait_stream(self.stream)
            return out
        if self.graph is None:
            self.static = [a.clone() for a in args]
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.out = self.fn(*self.static)
        for s, a in zip(self.static, args, strict=False):
            s.copy_(a)
        self.graph.replay()
        return self.out
