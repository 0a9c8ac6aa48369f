"""What the release of format 1 wrote, listed and offered. It made all of tests/data/format1."""

import hashlib
import inspect
import json
import re
import shutil

import pytest

import gradcheck_harness
from gradcheck_harness import verify, verify_case

from .helpers import ROOT, read_csv

STORED = ROOT / "tests/data/format1"
RELEASED = json.loads((STORED / "interface.json").read_text())


@pytest.mark.parametrize("dropped", ["journal.jsonl", "cases.csv"])
@pytest.mark.parametrize("stored", [STORED, STORED / "statuses"], ids=["grid", "statuses"])
def test_reports_and_journals_open_whole(cli, tmp_path, stored, dropped):
    (shutil.copytree(stored, tmp_path / "old") / dropped).unlink()
    assert cli("report", "old", "--out", "new").code == 1
    assert cli("report", "new", "--out", "newer").code == 1
    for name in ("cases.csv", "gradients.csv"):
        for old, new in zip(read_csv(stored / name), read_csv(f"newer/{name}"), strict=True):
            assert old.items() <= new.items()
    old, new = (json.loads((f / "run.json").read_text()) for f in (stored, tmp_path / "newer"))
    assert (old | {"format_version": 2}).items() <= new.items()


def test_a_journal_resumes(cli, tmp_path):
    head, *lines = (STORED / "journal.jsonl").read_text().splitlines(keepends=True)
    run = json.loads(head)["run"]
    flags = [f"--{name}={texts[0]}" for name, texts in run["settings"]["flags"].items()]
    cli("verify", "--case", "c1-m1-l1-model:linear", "--device", "cpu", "--out", "now")
    now = json.loads((tmp_path / "now/run.json").read_text())
    # Results from another Python, torch or TE are refused, so the header takes today's.
    run["versions"] |= {k: v for k, v in now["versions"].items() if k != "gradcheck_harness"}
    run["graph_sources"] |= now["graph_sources"]
    (tmp_path / "old").mkdir()
    (tmp_path / "old/journal.jsonl").write_text(
        json.dumps({"run": run}) + "\n" + "".join(lines[:3])
    )
    assert cli("verify", *flags, "--device", "cpu", "--resume", "--out", "old").code == 1
    old, new = (read_csv(folder / "cases.csv") for folder in (STORED, tmp_path / "old"))
    assert [(r["case"], r["status"]) for r in new] == [(r["case"], r["status"]) for r in old]
    assert sum(a["seconds"] == b["seconds"] for a, b in zip(old, new, strict=True)) >= 3


@pytest.mark.parametrize("config", RELEASED["ids"])
def test_configs_list_the_same_ids(cli, monkeypatch, config):
    monkeypatch.chdir(STORED)
    listed = cli("list", f"configs/{config}").out
    assert hashlib.sha256(listed.encode()).hexdigest()[:16] == RELEASED["ids"][config]


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_is_still_there(cli, command):
    offered = re.findall(r"--[\w-]+", cli(command, "--help").out)
    assert set(RELEASED["flags"][command].split()) <= set(offered)


def test_the_library_takes_the_same_calls(tmp_path):
    for name, parameters in RELEASED["parameters"].items():
        assert set(parameters) <= set(
            inspect.signature(getattr(gradcheck_harness, name)).parameters
        )
    options = {"device": "cpu", "timeout": 60, "out": tmp_path, "model": "linear", "chunks": 1}
    results = verify(None, jobs=1, microbatches=2, layers=[1, 2], graph_source="1.13", **options)
    assert (bool(results), results.exit_code, results.engine) == (False, 1, "cpu")
    for table, name in ((results.cases, "cases.csv"), (results.gradients, "gradients.csv")):
        assert set(read_csv(STORED / name)[0]) <= set(table.columns)
    verify_case("c2-m4-l3", reuse_buffers=True, **options).assert_verified()
    assert gradcheck_harness.__version__
