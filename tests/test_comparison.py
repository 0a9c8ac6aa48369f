"""Planted faults: each is flagged in its row, and named for what it is."""

import pytest
import torch

from gradcheck_harness import verify_case
from gradcheck_harness.cases.rules import make_case
from gradcheck_harness.check import compare
from gradcheck_harness.check.runs import run_eager
from gradcheck_harness.check.trace import Key, StepRecord, Trace
from gradcheck_harness.check.train import Training
from gradcheck_harness.engines.cpu import CpuEngine

from .helpers import SMALL, planted, wrapped

TARGET = "chunk1.layer1.weight"


def check(source, device="cpu"):
    results = verify_case("c1-m3-l2", graph_source=source, device=device, **SMALL)
    [case] = results.cases.itertuples()
    return case, results.gradients.query("status != 'ok'")


@pytest.mark.parametrize(
    ("fault", "status", "counts"),
    [
        ("p.grad[0, 0] = float('nan')", "nan", (1, 0)),
        ("p.grad[0, 0] = float('inf')", "nan", (0, 1)),
        ("p.grad = None", "missing", (0, 0)),
        ("p.grad.view(torch.int16)[0, 0] ^= 1", "mismatch", (0, 0)),
    ],
    ids=["nan", "infinity", "missing", "one bit"],
)
def test_a_fault_is_flagged_in_its_row_and_nothing_earlier(tmp_path, device, fault, status, counts):
    case, wrong = check(planted(tmp_path, f"if step == 2 and last: {fault}"), device)
    assert case.status == "fail"
    [row] = wrong.query("step <= 2").itertuples()
    assert (row.step, row.tensor, row.kind, row.status) == (2, TARGET, "param_grad", status)
    assert (row.graphed_nan, row.graphed_inf, row.eager_nan, row.eager_inf) == (*counts, 0, 0)
    assert case.reason.startswith(f"First wrong at step 2: the gradient of {TARGET}")
    assert ("first to turn non-finite" in case.reason) == (status == "nan")


@pytest.mark.parametrize(
    ("fault", "diagnosis"),
    [
        ("if microbatch == 2: p.grad -= fresh", "lost microbatch 2"),
        ("if microbatch != 2: p.grad -= fresh", "lost microbatches 1, 3"),
        ("if last: p.grad += fresh", "counted microbatch 3 twice"),
        ("if last: p.grad *= 0.3", "scaled by a constant factor of 0.3"),
        (
            "if last: p.grad.copy_(other.grad)",
            "another layer's gradient, that of chunk1.layer2.weight",
        ),
        (
            "if last: p.grad.copy_(memory.setdefault('old', p.grad.clone()))",
            "stale: the value of step 1 in place of this step's",
        ),
        ("if last: p.grad.view(torch.int16)[0, 0] ^= 1", "a rounding-sized difference"),
        ("if last: p.grad += torch.randn_like(p)", "unexplained"),
        ("if last: p.grad[0] = 5", "unexplained"),
        ("if last: p.grad.copy_(p.grad.flip(0))", "unexplained"),
    ],
)
def test_each_kind_of_fault_is_named(tmp_path, device, fault, diagnosis):
    case, wrong = check(planted(tmp_path, fault), device)
    first = next(wrong.itertuples())
    assert (first.tensor, first.diagnosis[: len(diagnosis)]) == (TARGET, diagnosis)
    assert diagnosis in case.reason
    assert wrong[wrong.step > first.step].diagnosis.str.startswith("knock-on").all()


@pytest.mark.parametrize("size", [1e-4, 1e-2, 1e3])
def test_noise_of_any_size_is_unexplained(tmp_path, size):
    _, wrong = check(planted(tmp_path, f"if last: p.grad += {size} * torch.randn_like(p)"))
    assert next(wrong.itertuples()).diagnosis == "unexplained"


def test_a_gradient_overwritten_after_it_was_returned(tmp_path):
    spoil = """
    def spoil(_):
        if modules[0].weight.grad is not None:
            modules[0].weight.grad.data.fill_(7)
    modules[1].weight.register_hook(spoil)
    """
    _, wrong = check(wrapped(tmp_path, after=spoil))
    first = next(wrong.itertuples())
    assert (first.tensor, first.diagnosis) == (TARGET, "overwritten after it was returned")


def test_an_output_overwritten_while_it_should_be_valid(tmp_path):
    spoil = """
    kept = []
    def keeping(x, graph=graphs[1]):
        kept.append(graph(x))
        return kept[-1]
    def spoiling(x, graph=graphs[5]):
        kept[-1].data.zero_()
        return graph(x)
    graphs = (graphs[0], keeping, *graphs[2:5], spoiling)
    """
    case, wrong = check(wrapped(tmp_path, after=spoil))
    assert case.status == "fail"
    assert set(wrong.tensor) == {"chunk1.layer2.output.mb1"}
    assert set(wrong.diagnosis) == {"overwritten after it was returned"}


@pytest.mark.parametrize(
    ("eager", "graphed", "status"),
    [
        ([1.0, float("nan")], [1.0, float("nan")], "nan"),
        ([1.0, float("inf")], [1.0, float("inf")], "nan"),
        ([0.0, 0.0], None, "missing"),
        (None, [0.0, 0.0], "mismatch"),
        ([0.0, 0.0], [0.0, 1e-45], "mismatch"),
        ([1.0, 2.0], [[1.0, 2.0]], "mismatch"),
    ],
)
def test_what_never_counts_as_equal(eager, graphed, status):
    def trace(values):
        tensor = None if values is None else torch.tensor(values)
        healthy = {Key("a", "param_grad"): torch.ones(2)}
        return Trace([StepRecord(healthy | {Key("b", "param_grad"): tensor})])

    assert not compare.identical(trace(eager), trace(graphed))
    assert [row.status for row in compare.differences(trace(eager), trace(graphed), 0.5)] == [
        status
    ]


@pytest.mark.parametrize(
    "values",
    [
        {"pp_rank": 0},
        {"pp_rank": 1, "grads": "main_grad", "mask": "per_chunk", "rotary": "per_chunk"},
        {"schedule": "random", "grads": "zeroed"},
        {"schedule": "shared", "grads": "preallocated", "recompute": True},
        {
            "layers": (1,),
            "model": "mlp",
            "bias": False,
            "grads": "main_grad",
            "delay_wgrad": "late",
        },
    ],
)
def test_the_eager_pipeline_agrees_with_plain_autograd(values):
    sizes = {"chunks": 3, "microbatches": 4, "layers": (2, 1, 2), "hidden_size": 16, "seq_len": 4}
    case, engine = make_case(sizes | {"dtype": "fp64"} | values), CpuEngine()
    trace = run_eager(case, engine)

    torch.manual_seed(case.seed)
    plain = Training(
        make_case(sizes | {"dtype": "fp64"} | values | {"delay_wgrad": "none"}), engine
    )
    layers, parameters, feed = plain.stack.layers, plain.stack.parameters, plain.feed
    for step, record in enumerate(trace.steps, 1):
        loss, inputs = 0, []
        for microbatch in range(case.microbatches):
            [hidden] = feed.inputs(layers[0].spec, step, microbatch)
            inputs.append(hidden.requires_grad_())
            for layer in layers:
                hidden = layer.core(hidden, **feed.kwargs(layer.spec, step, microbatch))
            loss += (hidden * feed.noise(hidden, "loss", step, microbatch, 0)).sum()
        keys = [Key(name, "param_grad") for name in parameters]
        keys += [Key(f"chunk1.input.mb{m + 1}", "input_grad") for m in range(case.microbatches)]
        gradients = torch.autograd.grad(loss, [*parameters.values(), *inputs])
        for key, gradient in zip(keys, gradients, strict=True):
            torch.testing.assert_close(record.values[key], gradient, rtol=1e-10, atol=1e-10)
        for parameter, gradient in zip(parameters.values(), gradients, strict=False):
            parameter.data -= gradient.clamp(-1, 1) / 128


def test_each_step_moves_every_bf16_weight():
    from gradcheck_harness.check.train import Runner

    case = make_case({"dtype": "bf16", "steps": 1, "hidden_size": 32})
    training = Training(case, CpuEngine())
    before = {name: p.detach().clone() for name, p in training.stack.parameters.items()}
    training.run([[Runner(layer.module, print)] * 2 for layer in training.stack.layers])
    for name, parameter in training.stack.parameters.items():
        assert (parameter != before[name]).float().mean() > 0.5, name
