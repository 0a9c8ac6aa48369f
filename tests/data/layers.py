"""Own layers for the tests: healthy ones, and one for each usual mistake."""

import os
import random

import torch
from torch import nn


class Healthy(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.options = {"device": spec.device, "dtype": spec.dtype}
        self.linear = nn.Linear(spec.hidden_size, spec.hidden_size, **self.options)

    def forward(self, hidden):
        return self.linear(hidden).tanh()


class HostRead(Healthy):
    def forward(self, hidden):
        return self.linear(hidden) / hidden.abs().max().item()


class HostBranch(Healthy):
    def forward(self, hidden):
        return self.linear(hidden if hidden.sum() > 0 else -hidden)


class HostList(Healthy):
    def forward(self, hidden):
        return self.linear(hidden) * hidden[0, 0].tolist()[0]


class PythonCounter(Healthy):
    calls = 0

    def forward(self, hidden):
        self.calls += 1
        return self.linear(hidden) * (1 + self.calls / 100)


class PythonBranch(Healthy):
    def forward(self, hidden):
        if random.random() < 0.5:
            hidden = hidden.tanh()
        return self.linear(hidden)


class AdvancedBuffer(Healthy):
    def __init__(self, spec):
        super().__init__(spec)
        self.norm = nn.BatchNorm1d(spec.batch_size, **self.options)

    def forward(self, hidden):
        return self.norm(self.linear(hidden))


class ReplacedCache(Healthy):
    """Each forward reads a tensor and drops it, though the graph keeps its address."""

    def __init__(self, spec):
        super().__init__(spec)
        self.offset = torch.ones(spec.hidden_size, **self.options)

    def forward(self, hidden):
        output = self.linear(hidden) + self.offset
        self.offset = torch.ones_like(self.offset)
        return output


class ReplacedScratch(Healthy):
    """Its numbers are right, because the graph writes the freed tensor before it reads it."""

    def __init__(self, spec):
        super().__init__(spec)
        self.scratch = torch.empty(spec.hidden_size, **self.options)

    def forward(self, hidden):
        output = self.linear(hidden) + self.scratch.copy_(hidden.detach()[0, 0])
        self.scratch = torch.empty_like(self.scratch)
        return output


class HostConstants(Healthy):
    """Healthy: a kernel takes a number from the host by value."""

    def forward(self, hidden):
        return self.linear(hidden) * torch.tensor(0.5) + torch.tensor([1.0, 2.0]).sum()


class Unrepeatable(Healthy):
    def __init__(self, spec):
        super().__init__(spec)
        unseeded = torch.Generator().manual_seed(int.from_bytes(os.urandom(4), "big"))
        self.jitter = 1 + 1e-6 * torch.randn(spec.hidden_size, generator=unseeded).to(spec.device)

    def forward(self, hidden):
        return self.linear(hidden) * self.jitter


class NoGradient(Healthy):
    def forward(self, hidden):
        return self.linear(hidden) * 0


class Overflows(Healthy):
    def forward(self, hidden):
        return self.linear(hidden) / 0


class Awkward(Healthy):
    """Healthy, with all that has raised false alarms: odd layouts, an unused weight, a -inf."""

    def __init__(self, spec):
        super().__init__(spec)
        self.unused = nn.Parameter(torch.ones(3, **self.options))
        self.register_buffer("mask", torch.tensor([0, float("-inf")], **self.options))

    def forward(self, hidden):
        return self.linear(hidden.transpose(0, 1).contiguous()).transpose(0, 1)


class Streams(Healthy):
    """Two inputs, a keyword argument, a side output and a None."""

    @staticmethod
    def make_inputs(spec, generator):
        options = {"generator": generator, "device": spec.device}
        hidden = torch.randn(5, spec.hidden_size, dtype=spec.dtype, **options)
        return hidden, torch.randint(5, (5,), **options)

    @staticmethod
    def make_kwargs(spec, generator):
        return {"gain": torch.rand(5, 1, generator=generator, device=spec.device, dtype=spec.dtype)}

    def forward(self, hidden, index, gain):
        output = self.linear(hidden) * gain + index[:, None]
        return output.tanh(), index.flip(0), output.square().mean(), None


class Sparse(Healthy):
    def __init__(self, spec):
        super().__init__(spec)
        self.table = nn.Embedding(spec.hidden_size, spec.hidden_size, sparse=True, **self.options)

    def forward(self, hidden):
        return self.linear(hidden) + self.table(hidden.argmax(-1))


class Transposed(Healthy):
    def forward(self, hidden):
        return self.linear(hidden.transpose(0, 1).contiguous()).transpose(0, 1)


class Hooked(Healthy):
    def __init__(self, spec):
        super().__init__(spec)
        self.linear.weight.register_hook(lambda gradient: gradient / 2)


class HookedLate(Healthy):
    @staticmethod
    def after_capture(spec, layer):
        layer.linear.weight.register_hook(lambda gradient: gradient / 2)


class ReturnsText(Healthy):
    def forward(self, hidden):
        return self.linear(hidden), "done"


_CACHED = []


def cached(spec):
    _CACHED.append(_CACHED[0] if _CACHED else Healthy(spec))
    return _CACHED[0]


def not_a_module(spec):
    return 3


class LossOnly(Healthy):
    @staticmethod
    def make_inputs(spec, generator):
        options = {"generator": generator, "device": spec.device}
        hidden = torch.randn(5, spec.hidden_size, dtype=spec.dtype, **options)
        return hidden, torch.randint(spec.hidden_size, (5,), **options)

    def forward(self, hidden, labels):
        return torch.nn.functional.cross_entropy(self.linear(hidden) + hidden, labels)


class Constants(Healthy):
    @staticmethod
    def make_kwargs(spec, generator):
        gain = torch.rand(1, generator=generator, device=spec.device, dtype=spec.dtype)
        return {"gain": gain, "how": "tanh", "scale": 0.5 + spec.index, "mask": None}

    def forward(self, hidden, gain, how, scale, mask):
        assert mask is None
        return getattr(self.linear(hidden) * gain * scale, how)()


class VaryingConstant(Constants):
    @staticmethod
    def make_kwargs(spec, generator):
        return Constants.make_kwargs(spec, generator) | {"scale": generator.initial_seed() / 2**32}


class Annealed(Healthy):
    """Its temperature changes between steps, in place."""

    def __init__(self, spec):
        super().__init__(spec)
        self.temperature = torch.ones(1, device=spec.device, dtype=spec.dtype)

    @staticmethod
    def between_steps(spec, layer, step):
        layer.temperature.fill_(1 + step)

    def forward(self, hidden):
        return self.linear(hidden) / self.temperature


class AnnealedInPython(Annealed):
    def __init__(self, spec):
        super().__init__(spec)
        self.temperature = 1.0

    @staticmethod
    def between_steps(spec, layer, step):
        layer.temperature = 1.0 + (step >= 2)


class WideRouter(Healthy):
    """Part of it leaves autocast, as a router in fp32 does."""

    def forward(self, hidden):
        with torch.autocast(hidden.device.type, enabled=False):
            return self.linear(hidden.float())


class WideRouterWithOwnAutocast(WideRouter):
    def forward(self, hidden):
        with torch.autocast(hidden.device.type, torch.bfloat16, cache_enabled=False):
            return super().forward(self.linear(hidden))


class OpsWithOwnAutocast(nn.Module):
    def __init__(self, spec):
        from transformer_engine.pytorch import ops

        super().__init__()
        self.ops = ops.Sequential(ops.Linear(spec.hidden_size, spec.hidden_size), ops.GELU())

    def forward(self, hidden):
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            return self.ops(hidden).float()
