"""Cases too long to keep whole: found by digests, and measured by a second pair of runs."""

import shutil

import pytest
import torch

from gradcheck_harness import verify_case
from gradcheck_harness.core.results import TensorRow
from gradcheck_harness.judge import compare
from gradcheck_harness.judge.listing import listed_steps

from ..helpers import LAYERS, SMALL, SMALL_FLAGS, planted, read_csv, recording, wrapped

TARGET = "chunk1.layer1.weight"


def check(steps, device="cpu", **axes):
    results = verify_case("c1-m2-l1", steps=steps, device=device, **SMALL | axes)
    [case] = results.cases.itertuples()
    return case, results.gradients


def test_a_fault_from_step_700_is_reported_there_with_its_diagnosis(tmp_path, device):
    source = planted(tmp_path, "if step >= 700 and microbatch == 2: p.grad -= fresh")
    case, rows = check(1000, device, graph_source=source, out=tmp_path / "out")
    assert (case.status, case.cause) == ("fail", "param_grad lost")
    assert case.reason.startswith(
        f"First wrong at step 700: the gradient of {TARGET} (lost microbatch 2; relative error 0."
    )
    assert set(rows.query("step < 700").status) == {"ok"}
    assert {1, 699, 700, 701, 1000} <= set(rows.step)
    assert max(path.stat().st_size for path in (tmp_path / "out").iterdir()) < 50_000


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("if step == 50 and last: p.grad.copy_(memory['old'])", "stale", "the value of step 49"),
        ("if step == 50 and last: p.grad[0, 0] = float('nan')", "wrong values", "(not finite)"),
        ("if step == 50 and last: p.grad = None", "lost", "never produced"),
        (
            "if step in (50, 57) and last: p.grad[0, 0] += 1 if step == 50 else float('inf')",
            "wrong values",
            "at step 57 is the first to turn non-finite",
        ),
    ],
    ids=["stale", "nan", "missing", "non-finite later"],
)
def test_a_late_fault_of_one_step_is_named(tmp_path, fault, cause, words):
    remember = "\nif last and p.grad is not None: memory['old'] = p.grad.clone()"
    case, _ = check(60, graph_source=planted(tmp_path, fault + remember))
    assert case.cause == f"param_grad {cause}"
    assert case.reason.startswith("First wrong at step 50")
    assert words in case.reason


def test_a_difference_that_does_not_come_again_still_fails(tmp_path):
    once = "if step == 9 and 'DONE' not in os.environ: os.environ['DONE'] = '1'; p.grad += 1"
    case, _ = check(12, graph_source=planted(tmp_path, once))
    assert (case.status, case.cause) == ("fail", "param_grad erratic")
    assert case.reason.startswith(f"First wrong at step 9: the gradient of {TARGET}")


def test_a_long_case_that_does_not_repeat_is_unstable_and_passes_with_a_tolerance():
    model = f"{LAYERS}:Unrepeatable"
    case, _ = check(40, model=model)
    assert (case.status, "accept that with --tolerance" in case.reason) == ("unstable", True)
    case, rows = check(40, model=model, tolerance=1e-3)
    assert case.status == "pass"
    assert 0 < case.rel_error == rows.rel_error.max() < 1e-3
    assert rows.step.nunique() < 16


@pytest.mark.parametrize(("factor", "status"), [(1.001, "pass"), (1.1, "fail")])
def test_a_tolerance_is_applied_at_every_step(tmp_path, factor, status):
    fault = f"if last: p.grad *= {factor} if step == 45 else 1.0001"
    case, rows = check(60, graph_source=planted(tmp_path, fault), tolerance=0.01)
    [row] = rows.query("step == 45 and tensor == @TARGET").itertuples()
    assert (case.status, row.rel_error) == (status, pytest.approx(factor - 1, rel=0.05))
    assert ("First wrong at step 45" in case.reason) == (status == "fail")


def test_an_eager_run_that_overflows_late_proves_nothing():
    steps = [{"w": torch.full([2], float("inf") if step == 30 else 1.0)} for step in range(1, 41)]
    failure = compare.why_worthless(recording(*steps))
    assert (failure.kind, failure.step, failure.not_finite) == ("no reference", 30, "w")


def test_the_listed_steps_stay_few():
    wrong = [TensorRow(step, "w", "output", "mismatch", 1, 1) for step in range(5, 100_001, 50)]
    assert len(listed_steps(range(1, 100_001), wrong)) < 32
    assert listed_steps(range(1, 33), []) == list(range(1, 33))
    assert listed_steps(range(1, 34), []) == [1, 33]


def test_progress_is_shown_and_the_report_reads_back(cli, tmp_path):
    case = "c1-m1-l1-steps:60"
    finished = cli("verify", "--case", case, *SMALL_FLAGS, "--out", "out")
    assert (finished.code, "eager run, step 10 of 60" in finished.err) == (0, True)
    (shutil.copytree(tmp_path / "out", tmp_path / "tables") / "journal.jsonl").unlink()
    assert cli("report", "tables", "--out", "again").code == 0
    assert read_csv("again/gradients.csv") == read_csv("out/gradients.csv")
    assert {row["step"] for row in read_csv("out/gradients.csv")} == {"1", "60"}


def test_the_time_out_grows_with_the_steps_and_still_ends_a_hang(tmp_path):
    slow = "modules[0].weight.register_hook(lambda _: time.sleep(0.02))"
    assert check(80, graph_source=wrapped(tmp_path, after=slow), timeout=2)[0].status == "pass"
    hang = planted(tmp_path, "if step == 25: time.sleep(600)")
    assert check(80, graph_source=hang, timeout=2)[0].cause == "time-out"
