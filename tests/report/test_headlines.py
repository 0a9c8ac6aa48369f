"""A headline claims no more than was checked."""

import json
import pkgutil
import shutil
import zipfile

import pytest

from gradcheck_harness import verify
from gradcheck_harness.core.config import load_plan
from gradcheck_harness.core.results import CaseResult
from gradcheck_harness.sources.files import GRAPH_PY
from gradcheck_harness.sources.releases import NEWEST_TESTED, fetch_wheel

from ..helpers import ONE_CASE, SMALL, SMALL_FLAGS, edited, git, shipped, verdicts

ONE = (*SMALL_FLAGS, *ONE_CASE)


def test_skipped_cases_make_a_run_partly_verified(cli, tmp_path):
    arguments = ("verify", *ONE, "--recipe", "none,delayed")
    finished = cli(*arguments)
    assert finished.code == 0
    for text in (finished.out, (tmp_path / "reports/latest/summary.md").read_text()):
        assert "PARTLY VERIFIED: 1 pass, 1 skipped" in text
        assert "1 skipped: " in text.partition("Not checked")[2]
    assert cli("report", "reports/latest", "--strict", "--out", "again").code == 3
    assert cli(*arguments, "--strict").code == 3
    assert cli("verify", *ONE, "--strict").code == 0
    axes = {"chunks": 1, "microbatches": 1, "layers": 1, "recipe": ["none", "delayed"], **SMALL}
    assert not verify(device="cpu", strict=True, **axes)


@pytest.mark.parametrize(
    ("source", "keys", "code", "status"),
    [
        ("1.13.0", "", 0, "xfail"),
        ("installed", "", 1, "xpass"),
        ("installed", "warmups = 0", 3, "error"),
        ("installed", 'warmups = 0\nraises = "KeyError"', 0, "xfail"),
        ("1.13.0", 'raises = "KeyError"', 1, "fail"),
        ("1.13.0", 'cause = "param_grad lost"', 0, "xfail"),
        ("1.13.0", 'cause = ["scaled", "Lost"]', 0, "xfail"),
        ("1.13.0", 'cause = "overwritten"', 1, "fail"),
    ],
)
def test_expectations(cli, tmp_path, source, keys, code, status):
    (tmp_path / "c.toml").write_text(f'[[grid]]\nexpect = "fail"\nreason = "old"\n{keys}')
    finished = cli("verify", "c.toml", *ONE, "--graph-source", source)
    assert (finished.code, *verdicts("reports/latest").values()) == (code, status)
    assert ("AS EXPECTED: 1 xfail" in finished.out) == (status == "xfail")


def test_an_error_of_the_eager_run_is_never_expected(cli, tmp_path):
    (tmp_path / "m.py").write_text("def f(spec): raise ValueError('known')")
    (tmp_path / "c.toml").write_text('[[grid]]\nexpect = "fail"\nreason = "x"\nraises = "known"')
    assert cli("verify", "c.toml", "--device", "cpu", "--model", "m.py:f").code == 3
    assert list(verdicts("reports/latest").values()) == ["error"]


def test_shipped_expectations_name_their_cause():
    planned = (*shipped("known-defects"), *shipped("upstream-reports"))
    assert all(item.expected.causes or item.expected.raises for item in planned if item.expected)


@pytest.mark.parametrize(("capability", "status"), [(9, "xpass"), (10, "pass")])
def test_a_finding_of_some_gpus_is_not_expected_of_others(tmp_path, capability, status):
    (config := tmp_path / "c.toml").write_text(
        '[[grid]]\nexpect = "fail"\nreason = "x"\ncapability = [8, 9]'
    )
    [item] = load_plan(config, {})
    assert CaseResult("", "pass", capability=capability).placed(item).status == status
    limited = [item.expected for item in shipped("known-defects") if item.expected]
    assert {e.reason.partition(":")[0] for e in limited if e.capabilities} == {
        "checkpoint-requantizes-weight",
        "checkpoint-frees-cached-weight",
    }


@pytest.mark.parametrize("source", ["te", "te@HEAD", f"te/{GRAPH_PY}"])
def test_changes_beside_graph_py_are_named_as_unchecked(cli, tmp_path, source):
    with zipfile.ZipFile(fetch_wheel(NEWEST_TESTED)) as wheel:
        wheel.extractall(tmp_path / "te", [GRAPH_PY, "transformer_engine/pytorch/utils.py"])
    assert "\nVERIFIED" in cli("verify", *ONE, "--graph-source", "te").out
    with (tmp_path / "te/transformer_engine/pytorch/utils.py").open("a") as utils:
        utils.write("def make_weak_ref(x): return x\n")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "change"]):
        git(tmp_path / "te", *arguments)
    out = cli("verify", *ONE, "--graph-source", source).out
    assert "were not used: pytorch/utils.py." in out
    assert "PARTLY VERIFIED" in out


def test_a_value_without_effect_is_mentioned(cli):
    out = cli("verify", *ONE, "--schedule", "shared", "--pp-size", "4").out
    assert out.count("--pp-size has no effect") == 1
    assert "no effect" not in cli("verify", *ONE, "--pp-size", "4").out


def test_earlier_reports_do_not_pass_for_those_of_a_refused_run(cli, tmp_path):
    cli("verify", *ONE)
    started = json.loads((tmp_path / "reports/latest/run.json").read_text())["started"]
    for name in ("summary.md", "report.html"):
        text = (tmp_path / "reports/latest" / name).read_text(encoding="utf-8")
        assert (started in text, "gradcheck verify --device cpu" in text) == (True, True)
    for mistake in (["--layers", "0"], ["--no-such-flag"]):
        assert f"from an earlier run, started {started}" in cli("verify", *mistake).err


def test_the_condition_leaves_errors_aside(cli, tmp_path):
    flags = ("--chunks", "1", "--microbatches", "1,2", "--layers", "1,2", "--warmups", "0,1")
    source = edited(tmp_path, "range(num_warmup_iters)", "range(1 // num_warmup_iters)", "1.13.0")
    out = cli("verify", *SMALL_FLAGS, *flags, "--graph-source", source).out
    assert "exactly when layers ≥ 2 and microbatches ≥ 2. That leaves aside 4 without" in out


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Whole runs a, b and c, and b as it is after a kill, with and without its journal."""
    folder = tmp_path_factory.mktemp("runs")
    for seed, name in enumerate("abc"):
        axes = {"chunks": 1, "microbatches": 1, "layers": [1, 2], "seed": seed, **SMALL}
        verify(device="cpu", out=folder / name, **axes)
    cut(folder / "b", folder / "killed")
    return folder


def cut(whole, killed):
    killed.mkdir()
    lines = (whole / "journal.jsonl").read_text().splitlines(keepends=True)
    (killed / "journal.jsonl").write_text("".join(lines[:-1]))


@pytest.mark.parametrize("journal", [True, False])
def test_no_chain_of_merges_completes_a_killed_run(cli, tmp_path, runs, journal):
    assert cli("report", runs / "a", runs / "killed", "--out", "first").code == 3
    assert cli("report", runs / "a", runs / "c", "--out", "second").code == 0
    if not journal:
        (tmp_path / "first/journal.jsonl").unlink()
    both = cli("report", "first", "second", "--out", "both")
    assert (both.code, "1 of 6 cases did not run" in both.out) == (3, True)
    assert "VERIFIED: 6 pass" in cli("report", "both", runs / "b", "--out", "all").out


def test_a_retry_completes_a_killed_shard(cli, tmp_path):
    for index in "12":
        cli("verify", *ONE, "--seed", "0-3", "--shard", f"{index}/2", "--out", index)
    cut(tmp_path / "2", tmp_path / "killed")
    assert cli("report", "1", "killed", "--out", "merged").code == 3
    assert "VERIFIED: 4 pass" in cli("report", "1", "killed", "2", "--out", "merged").out


@pytest.mark.parametrize("stage", ["report.journal.CaseResult.to_json", "report.tables.case_row"])
def test_a_report_cut_short_leaves_the_old_files(cli, tmp_path, runs, monkeypatch, stage):
    folder = shutil.copytree(runs / "a", tmp_path / "a")

    def contents():
        return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}

    before, seen = contents(), []

    def look(*arguments):  # at what a kill would leave at this moment
        seen.append(contents())
        return real(*arguments)

    real = pkgutil.resolve_name(f"gradcheck_harness.{stage}")
    monkeypatch.setattr(f"gradcheck_harness.{stage}", look)
    assert cli("report", "a", "--out", "a").code == 0
    assert len(seen) >= 2
    for files in seen:
        assert files.pop("journal.jsonl").count(b"\n") == 3
        assert files.items() <= before.items()
        assert len(files) == 6
