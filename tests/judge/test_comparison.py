"""Planted faults: each is flagged in its row, and named for what it is."""

import pytest
import torch

from gradcheck_harness import verify_case
from gradcheck_harness.judge import compare

from ..helpers import SMALL, planted, recording, wrapped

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
    assert ("(not finite)" in case.reason) == (status == "nan")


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
    assert diagnosis.replace("unexplained", "Something changes it afterwards") in case.reason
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


def test_a_gradient_overwritten_between_its_return_and_its_accumulation(tmp_path, device):
    spoil = """
    def spoil(returned):
        returned.data.fill_(7)
    modules[0].weight.register_hook(spoil)
    """
    _, wrong = check(wrapped(tmp_path, after=spoil), device)
    first = next(wrong.itertuples())
    assert (first.tensor, first.diagnosis) == (TARGET, "overwritten after it was returned")


@pytest.mark.gpu
def test_a_gradient_that_is_accumulated_late_is_not_called_overwritten(tmp_path):
    spoil = """
    def wrong_and_slow(returned):
        torch.cuda._sleep(50_000_000)
        return returned.square()
    for parameter in modules[-1].parameters():
        parameter.register_hook(wrong_and_slow)
    """
    case, wrong = check(wrapped(tmp_path, after=spoil), "cuda")
    assert case.status == "fail"
    assert list(wrong[wrong.diagnosis.str.contains("overwritten")].tensor) == []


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
    def run(values):
        return recording(
            {"a": torch.ones(2), "b": None if values is None else torch.tensor(values)}
        )

    rows = compare.differences(run(eager), run(graphed), 1, tolerance=0.5)
    assert [(row.tensor, row.status) for _, row in rows] == [("b", status)]
