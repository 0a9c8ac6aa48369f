"""More members of the kinds in samples.py. tests/devices/test_layers.py has the verdict on each."""

import random
import types

import numpy
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .samples import buffer, keep, layer, ramp


def statement(code):
    """A layer that runs the code on a copy `z` of its activations."""
    compiled = compile(code, "statement", "exec")

    def body(self, y):
        names = {"torch": torch, "s": self, "y": y, "z": y.clone()}
        exec(compiled, names)
        return names["z"]

    return layer(body, keep("index", lambda s, spec: torch.arange(2, device=spec.device)))


def with_backward(body):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return y.clone()

        @staticmethod
        def backward(ctx, gradient):
            return body(gradient)

    return layer(lambda s, y: Function.apply(y))


# Between the host and the device.

scalar_to_device = layer(lambda s, y: y * torch.tensor(0.5, device=y.device))
new_tensor = layer(lambda s, y: y * y.new_tensor([0.5]))
moved_range = layer(lambda s, y: y * torch.arange(s.width).to(y))
from_numpy = layer(lambda s, y: y * torch.from_numpy(numpy.ones(s.width)).to(y.device, y.dtype))
moved_attribute = layer(
    lambda s, y: y * s.table.to(y.device), keep("table", lambda s, _: torch.ones(s.width))
)
host_index = layer(lambda s, y: y[torch.arange(len(y))])
to_host = layer(lambda s, y: y * y.detach().to("cpu").mean())
synchronised = layer(lambda s, y: (torch.cuda.synchronize(), y)[1])
reseeded = layer(lambda s, y: (torch.manual_seed(7), y * torch.rand_like(y))[1])
fill_by_row_mask = statement("z[y[..., 0] > 1] = 0.0")
add_by_mask = statement("z[y > 0] += 1")
index_by_number = statement("z = y + y[s.index[1]]")
looked_up = statement("z = y + torch.nn.functional.embedding(s.index.repeat(2000), y[0]).mean()")
trainable_fill = statement("z = y.index_fill(0, s.index[:1], y.mean())")
clamped_by_tensor = statement("z = y.clamp(max=y.detach().mean())")
spaced = statement("z = y * torch.linspace(0, 1, s.width, device=y.device)")
range_to_tensor = statement("z = y + torch.arange(s.index[1], device=y.device)")
where_host_scalar = statement("z = torch.where(y > 0, y, torch.tensor(0.5))")
fill_slice = statement("z[0] = 1.0")
fill_element = statement("z[0, 0, 0] = 1.0")
fill_by_mask = statement("z[y > 0] = 0.0")
fill_by_index = statement("z[s.index[:1]] = 1.0")
copy_by_index = statement("z[s.index] = y[:2] * 2")
device_fill_by_mask = statement("z[y > 0] = y.mean()")
masked_fill_by_tensor = statement("z = y.masked_fill(y > 0, y.detach().mean())")
device_slice_bound = statement("z[: s.index[1]] = 0")
repeat_by_tensor = statement("z = y + y[:2].repeat_interleave(s.index, 0).mean()")
repeat_with_size = statement("z = y + y[:2].repeat_interleave(s.index, 0, output_size=1).mean()")
repeat_by_number = statement("z = y + y.repeat_interleave(2, 0).mean()")
where_scalar = statement("z = torch.where(y > 0, y, 0.5)")
full_on_device = statement("z = y * torch.full((), 0.5, device=y.device)")
sampled = statement("z = y + torch.multinomial(y[0].detach().softmax(-1), 1)")
drawn_normal = statement("z = y + torch.normal(y.detach(), y.detach().abs())")
distribution = statement("z = torch.distributions.Normal(y, y.exp()).rsample()")
counted = statement("z = y + s.index.bincount(minlength=2).sum()")
histogram = statement("z = y + y.detach().histc(4).sum()")
bounded_histogram = statement("z = y + y.detach().histc(4, -1, 1).sum()")
membership = statement("z = y + torch.isin(y.argmax(-1, True), s.index)")
asserted_on_device = statement("torch._assert_async(y.isfinite().all())")
permuted = statement("z = y[torch.randperm(len(y), device=y.device)]")
one_hot_of_unknown_width = layer(lambda s, y: y + functional.one_hot(y.argmax(-1)).sum())
host_item = layer(lambda s, y: y * s.gain.item(), keep("gain", lambda *_: torch.tensor(0.5)))
host_arithmetic = layer(lambda s, y: y * torch.ones(3).cumsum(0).tolist()[1])
list_in_backward = with_backward(lambda g: g * g.flatten().tolist()[0])
constant_in_backward = with_backward(lambda g: g * torch.tensor([0.5], device=g.device))


def _count_on_host(self, y):
    self.calls += 1
    return y * self.calls.clone()


host_counter = layer(_count_on_host, keep("calls", lambda *_: torch.zeros(())))
numpy_random = layer(lambda s, y: y * numpy.random.rand())


@torch.library.custom_op("kinds::doubled", mutates_args=())
def _doubled(y: torch.Tensor) -> torch.Tensor:
    return y * 2


@torch.library.custom_op("kinds::jittered", mutates_args=())
def _jittered(y: torch.Tensor) -> torch.Tensor:
    return y * random.random()


_doubled.register_autograd(lambda _, gradient: gradient * 2)
_jittered.register_autograd(lambda _, gradient: gradient)
custom_op = layer(lambda s, y: _doubled(y))
random_in_custom_op = layer(lambda s, y: _jittered(y))

checkpoint_with_random_state = layer(lambda s, y: checkpoint(s.proj, y, use_reentrant=False))

# Views, and operations that return None or resize.

negated_view = layer(lambda s, y: torch.complex(y, y.cos()).conj().imag * y)
gru = layer(lambda s, y: s.rnn(y)[0], keep("rnn", lambda s, _: nn.GRU(s.width, s.width, **s.where)))
resized = statement("z = y * y.new_ones(1).resize_(y.shape).fill_(2)")
sparse_gradient = layer(
    lambda s, y: y + s.table(y.argmax(-1)),
    keep("table", lambda s, _: nn.Embedding(s.width, s.width, sparse=True, **s.where)),
)
sparse_buffer = layer(lambda s, y: y, buffer("table", lambda s, _: ramp(s).diag().to_sparse()))

# State, wherever it is kept.


def _tally(find):
    def body(self, y):
        find(self).add_((y > 0).sum())
        return y

    return body


def _zero(self, spec=None):
    return torch.zeros((), **self.where)


def _remember(self, y):
    self.last = y.detach().mean()
    return y


def _log(self, y):
    self.history.append(y.detach().mean())
    return y


def _count(self, y):
    self.calls += 1
    return y if self.calls < 1000 else y * 0


def _start_once(self, y):
    if not self.started:
        self.started, self.table = True, ramp(self).cos()
    return y * self.table


def weight_in_closure(spec):
    gain = torch.ones(spec.hidden_size, device=spec.device, requires_grad=True)
    return layer(lambda s, y: y * gain)(spec)


def _restored(spec, module):
    module.norm.reset_running_stats()


counter_in_dict = layer(
    _tally(lambda s: s.stats["a"][0]), keep("stats", lambda s, _: {"a": [_zero(s)]})
)
counter_in_object = layer(
    _tally(lambda s: s.stats.load), keep("stats", lambda s, _: types.SimpleNamespace(load=_zero(s)))
)
counter_in_frozen_parameter = layer(
    _tally(lambda s: s.load), keep("load", lambda s, _: nn.Parameter(_zero(s), False))
)
growing_list = layer(_log, keep("history", lambda *_: []))
last_mean = layer(_remember)
unwritten_workspace = layer(lambda s, y: y, keep("room", lambda s, _: torch.empty(999, **s.where)))
lazy_attribute = layer(_start_once, keep("started", lambda *_: False))
module_in_list = layer(
    lambda s, y: s.extra[0](y), keep("extra", lambda s, _: [nn.Linear(s.width, s.width, **s.where)])
)
late_branch = layer(_count, keep("calls", lambda *_: 0))
rare_numpy_drop = layer(lambda s, y: y * 0 if numpy.random.rand() < 1e-6 else y)
rare_host_drop = layer(lambda s, y: y * 0 if torch.rand(()) < 1e-6 else functional.dropout(y))
restored_batch_norm = layer(
    lambda s, y: s.norm(y.flatten(0, 1)).view_as(y),
    keep("norm", lambda s, _: nn.BatchNorm1d(s.width, **s.where)),
)
restored_batch_norm.after_capture = _restored


class TrainableKeyword(nn.Module):
    @staticmethod
    def make_kwargs(spec, generator):
        where = {"device": spec.device, "dtype": spec.dtype, "generator": generator}
        return {"gain": torch.rand(spec.hidden_size, **where).requires_grad_() * 2}

    def __init__(self, spec):
        super().__init__()
        self.proj = nn.Linear(
            spec.hidden_size, spec.hidden_size, device=spec.device, dtype=spec.dtype
        )

    def forward(self, hidden, gain):
        return self.proj(hidden) * gain
