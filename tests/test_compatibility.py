"""What each release wrote, listed and offered. It made all of its folder in tests/data."""

import hashlib
import inspect
import json
import re
import shutil

import pytest

import gradcheck_harness
from gradcheck_harness import verify, verify_case
from gradcheck_harness.core.ids import parse_id
from gradcheck_harness.core.results import FORMAT_VERSION

from .helpers import ROOT, read_csv

STORED = ROOT / "tests/data/format1"
RELEASES = sorted((ROOT / "tests/data").glob("format*"))
INTERFACES = {folder: json.loads((folder / "interface.json").read_text()) for folder in RELEASES}
REPORTS = sorted(path.parent for folder in RELEASES for path in folder.rglob("run.json"))
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


@pytest.mark.parametrize("dropped", ["journal.jsonl", "cases.csv"])
@pytest.mark.parametrize("stored", REPORTS, ids=lambda folder: folder.name)
def test_reports_and_journals_open_whole(cli, tmp_path, stored, dropped):
    old = json.loads((stored / "run.json").read_text())
    (shutil.copytree(stored, tmp_path / "old") / dropped).unlink()
    assert cli("report", "old", "--out", "new").code == old["exit_code"]
    assert cli("report", "new", "--out", "newer").code == old["exit_code"]
    for name in ("cases.csv", "gradients.csv"):
        for then, now in zip(read_csv(stored / name), read_csv(f"newer/{name}"), strict=True):
            assert then.items() <= now.items()
    new = json.loads((tmp_path / "newer/run.json").read_text())
    assert {key: new[key] for key in old} == old | {"format_version": FORMAT_VERSION}
    assert bool(new["not_checked"]) >= old.get("verdict", "").startswith("PARTLY")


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


@pytest.mark.parametrize(
    ("release", "config"),
    [(folder, config) for folder in RELEASES for config in INTERFACES[folder]["ids"]],
    ids=lambda value: getattr(value, "name", None),
)
def test_configs_list_the_same_ids(cli, monkeypatch, release, config):
    monkeypatch.chdir(release)
    listed = cli("list", f"configs/{config}").out
    assert hashlib.sha256(listed.encode()).hexdigest()[:16] == INTERFACES[release]["ids"][config]


@every_release
def test_every_flag_parameter_and_default_is_still_there(cli, release):
    for command, flags in INTERFACES[release]["flags"].items():
        assert set(flags.split()) <= set(re.findall(r"--[\w-]+", cli(command, "--help").out))
    for name, parameters in INTERFACES[release]["parameters"].items():
        offered = inspect.signature(getattr(gradcheck_harness, name)).parameters
        assert set(parameters) <= set(offered)
    defaults = json.loads((release / "defaults.json").read_text())
    assert defaults.items() <= parse_id("c2-m2-l2").settings().items()


def test_the_library_takes_the_same_calls(tmp_path):
    options = {"device": "cpu", "timeout": 60, "out": tmp_path, "model": "linear", "chunks": 1}
    results = verify(None, jobs=1, microbatches=2, layers=[1, 2], graph_source="1.13", **options)
    assert (bool(results), results.exit_code, results.engine) == (False, 1, "cpu")
    for table, name in ((results.cases, "cases.csv"), (results.gradients, "gradients.csv")):
        assert set(read_csv(STORED / name)[0]) <= set(table.columns)
    verify_case("c2-m4-l3", reuse_buffers=True, **options).assert_verified()
    assert gradcheck_harness.__version__
