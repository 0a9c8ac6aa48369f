"""The stack workload's loop against plain autograd."""

import pytest
import torch

from gradcheck_harness.core.workload import make_case
from gradcheck_harness.devices.cpu import CpuEngine
from gradcheck_harness.record.recorder import Key
from gradcheck_harness.workloads.stack.trainer import StackTrainer
from gradcheck_harness.workloads.stack.training import feed, loop
from gradcheck_harness.workloads.stack.training.layers import build_stack
from gradcheck_harness.workloads.stack.training.setup import Setup

from ...helpers import record

DELAYED = {"layers": (1,), "model": "mlp", "bias": False, "delay_wgrad": "late"}


@pytest.mark.parametrize(
    "values",
    [
        {"pp_rank": 0},
        {"pp_rank": 1, "grads": "main_grad", "mask": "per_chunk", "rotary": "per_chunk"},
        {"schedule": "random", "grads": "zeroed"},
        {"schedule": "shared", "grads": "preallocated", "recompute": True},
        {"grads": "main_grad", **DELAYED},
    ],
)
def test_the_eager_pipeline_agrees_with_plain_autograd(values):
    sizes = {"chunks": 3, "microbatches": 4, "layers": (2, 1, 2), "hidden_size": 16, "seq_len": 4}
    values = sizes | {"dtype": "fp64"} | values
    recording = record(StackTrainer(CpuEngine()), make_case(values))

    case = Setup.of(make_case(values | {"delay_wgrad": "none", "recompute": False}), "cpu")
    layers, parameters = build_stack(case)
    tables = [feed.rotary_table(case, chunk) for chunk in range(case.chunks)]
    assert len(recording.steps) == 3
    for step in recording.steps:
        loss, inputs = 0, []
        for microbatch in range(case.microbatches):
            [hidden] = feed.first_inputs(case, step, microbatch)
            inputs.append(hidden.requires_grad_())
            for index, layer in enumerate(layers):
                hidden = layer(hidden, **feed.keywords(case, tables, index, step, microbatch))
            loss += (hidden * feed.noise(case, hidden, "loss", step, microbatch, 0)).sum()
        keys = [Key(name, "param_grad") for name in parameters]
        keys += [Key(f"chunk1.input.mb{m + 1}", "input_grad") for m in range(case.microbatches)]
        gradients = torch.autograd.grad(loss, [*parameters.values(), *inputs])
        for key, gradient in zip(keys, gradients, strict=True):
            torch.testing.assert_close(recording.whole(step)[key], gradient, rtol=1e-10, atol=1e-10)
        for parameter, gradient in zip(parameters.values(), gradients, strict=False):
            parameter.data -= gradient.clamp(-1, 1) / 128


def test_each_step_moves_every_bf16_weight(monkeypatch):
    case = make_case({"dtype": "bf16", "steps": 1, "hidden_size": 32})
    layers, parameters = build_stack(Setup.of(case, "cpu"))
    before = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    monkeypatch.setattr(loop, "build_stack", lambda _: (layers, parameters))
    record(StackTrainer(CpuEngine()), case)
    for name, parameter in parameters.items():
        assert (parameter != before[name]).float().mean() > 0.5, name


@pytest.mark.parametrize(("recipe", "block"), [("delayed", 16), ("mxfp8", 32), ("nvfp4", 128)])
def test_each_expert_gets_tokens_in_whole_blocks_of_its_recipe(recipe, block):
    cases = [make_case({"model": "grouped", "recipe": recipe, "seq_len": n}) for n in range(1, 257)]
    splits = [Setup.of(case, "cpu").expert_splits for case in cases if not case.why_refused()]
    assert len(splits) >= 3
    assert all(tokens and tokens % block == 0 for pair in splits for tokens in pair)
