"""A workload of two ranks, through the same judge, sweep, reports and search as any other."""

import re
import shutil

import psutil
import pytest

from gradcheck_harness import verify, verify_case

from ..helpers import ROOT, SMALL, read_csv

CASE = "c1-m1-l1-workload:pair"
pytestmark = pytest.mark.usefixtures("pair")


def test_two_ranks_pass_beside_cases_of_one(device):
    axes = {"chunks": 1, "microbatches": 1, "layers": 1, "seed": [0, 1], **SMALL}
    results = verify(workload=["stack", "pair"], device=device, jobs=1, **axes)
    assert list(results.cases.status) == ["pass"] * 4
    rows = results.gradients.query("case == @CASE and step == 3")
    assert list(zip(rows["rank"], rows.tensor, strict=True)) == [
        (rank, name) for rank in (0, 1) for name in ("output", "weight")
    ]


@pytest.mark.parametrize("steps", [3, 40])
def test_a_fault_on_one_rank_is_found_there(monkeypatch, steps):
    monkeypatch.setenv("PAIR_FAULT", f"if graphs and rank == 1 and step == {steps - 1}: grad *= 3")
    [case] = verify_case(CASE, steps=steps, device="cpu").cases.itertuples()
    assert (case.status, case.cause) == ("fail", "param_grad scaled")
    assert case.reason.startswith(
        f"First wrong at step {steps - 1}: the gradient of weight on rank 1 (scaled by a constant "
        "factor of 3;"
    )


@pytest.mark.parametrize(
    ("fault", "status", "cause", "words"),
    [
        ("raise KeyError('planted')", "error", "eager KeyError", "run on rank 1 raised KeyError"),
        ("__import__('os').abort()", "error", "crash", "on rank 1 crashed with SIGABRT"),
        ("__import__('time').sleep(99)", "error", "time-out", "Timed out after 2 s"),
        ("grad += __import__('os').getpid()", "unstable", "unstable", "weight on rank 1 at step 2"),
    ],
)
def test_the_rank_that_goes_wrong_is_named_and_none_is_left(
    monkeypatch, fault, status, cause, words
):
    monkeypatch.setenv("PAIR_FAULT", f"if rank == 1 and step == 2: {fault}")
    timeout = 2 if cause == "time-out" else 60
    earlier = set(psutil.Process().children(recursive=True))
    [case] = verify_case(CASE, device="cpu", timeout=timeout).cases.itertuples()
    assert (case.status, case.cause, words in case.reason) == (status, cause, True), case.reason
    servers = psutil.Process().children()
    assert {process for server in servers for process in server.children(recursive=True)} <= earlier


def test_reports_and_shrinking_keep_the_rank(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PAIR_FAULT", "if graphs and rank == 1 and step > 1: grad.zero_()")
    finished = cli("shrink", "--case", f"{CASE}-seed:3", "--device", "cpu", "--out", "s")
    assert (finished.code, "weight on rank 1, step 2" in finished.out) == (1, True)
    assert [row["case"] for row in read_csv("s/cases.csv")] == ["c1-m1-l1-steps:2-workload:pair"]
    assert "gradcheck verify" in (tmp_path / "s/issue.md").read_text()
    (shutil.copytree(tmp_path / "s", tmp_path / "tables") / "journal.jsonl").unlink()
    assert cli("report", "tables", "--out", "again").code == 1
    assert read_csv("again/gradients.csv") == read_csv("s/gradients.csv")


def test_only_the_axis_names_a_workload():
    for package in ("judge", "sweep", "report", "search"):
        for path in (ROOT / "gradcheck_harness" / package).rglob("*.py"):
            assert not re.search(
                r"""["']stack["']|\.workloads\b|Stack\b(?<!ExitStack)""", path.read_text()
            ), path
