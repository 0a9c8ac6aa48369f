"""`verify_training`, and the reports of a script."""

import shlex
import threading

import pytest
import torch

from gradcheck_harness import UsageError, verify_training
from gradcheck_harness.core.ids import case_id, parse_id
from gradcheck_harness.core.results import CaseResult, RunInfo
from gradcheck_harness.core.workload import make_case
from gradcheck_harness.judge import listing
from gradcheck_harness.report.text import rerun_command

from ...helpers import read_csv, recording
from .scripts import edited, results_of


def test_a_closure_trains_a_copy_of_what_it_holds(device):
    model = torch.nn.Linear(4, 4)
    before = model.weight.clone()

    def train(graphs):
        optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.1)
        inputs = torch.randn(3, 4, device=device)
        step = torch.cuda.make_graphed_callables(model, (inputs,)) if graphs else model
        while True:
            optimizer.zero_grad()
            step(inputs).square().sum().backward()
            optimizer.step()

    results = verify_training(train, device=device, steps=3)
    assert (bool(results), results.engine, results.cases.replays[0]) == (True, device, 6)
    assert model.weight.equal(before)


def test_bad_functions_are_refused():
    lock = threading.Lock()
    with pytest.raises(UsageError, match="function of `graphs: bool`"):
        verify_training(lambda model, graphs: None)
    with pytest.raises(UsageError, match="Make that object inside"):
        verify_training(lambda graphs: lock)
    with pytest.raises(UsageError, match="steps"):
        verify_training(lambda graphs: None, steps=0)


def test_the_reports_open_again_with_or_without_the_journal(cli, tmp_path):
    path = edited(
        tmp_path, "captured_step", "rate = torch.tensor(1e-2, device=device)", "rate = 0.1"
    )
    assert results_of(path, out=tmp_path / "a").exit_code == 1
    [row] = read_csv("a/cases.csv")
    assert (row["workload"], row["hidden_size"], row["chunks"]) == ("script", "", "")
    assert "the updated 0.weight (its update is scaled by 2" in row["reason"]
    assert cli("report", "a", "--out", "b").code == 1
    (tmp_path / "a/journal.jsonl").unlink()
    assert cli("report", "a", "--out", "c").code == 1
    for name in ("cases.csv", "gradients.csv"):
        assert read_csv(f"a/{name}") == read_csv(f"b/{name}") == read_csv(f"c/{name}")


@pytest.mark.parametrize(
    "words",
    [["python", "t.py", "--betas", "0.9,0.99;x", "-a:b"], ["sh", "-c", "echo 'é $X' | cat"]],
)
def test_a_command_stays_as_typed(words):
    case = make_case(
        {"command": shlex.join(words), "eager_command": "A=1 python 'a b'", "steps": 3}
    )
    assert parse_id(case_id(case)) == case
    result = CaseResult(case_id(case), "fail", settings=case.settings())
    again = shlex.split(rerun_command(result, RunInfo("cpu", "cpu", {}, {}, {}, {})))
    assert again[6:] == ["--eager", "A=1 python 'a b'", "--steps", "3", "--", *words]


def test_of_a_large_model_the_wrong_tensors_are_measured_first(monkeypatch):
    monkeypatch.setattr(listing, "MEASURED_BYTES", 2 * 80)
    right = {name: torch.ones(10) for name in "abcd"}
    eager, graphed = recording(*[right] * 4), recording(right, right, right | {"d": right["d"] * 2})
    steps, listed, keys = listing.measured_part(eager, graphed, [1, 2, 3, 4], 3)
    assert (steps, listed, {key[0] for key in keys}) == ([2, 3], [1, 2, 3], {"d", "a"})
