"""The report files: their content, hostile text in them, and reading them back."""

import csv
import json
import shutil
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pandas
import pytest

from gradcheck_harness import verify
from gradcheck_harness.sources.files import resolve

from ..helpers import ONE_CASE, SMALL, SMALL_FLAGS, read_csv, wrapped

HOSTILE = "=cmd|'x' </script><img src=x onerror=alert(1)> ]]> \x1b[2J `a` [b](c) | [bold]"


@pytest.fixture(scope="module")
def failing_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    verify(graph_source="1.13.0", chunks=1, device="cpu", out=out, **SMALL)
    return out


def test_the_files_agree(failing_run):
    cases, gradients = (pandas.read_csv(failing_run / n) for n in ("cases.csv", "gradients.csv"))
    assert list(cases.columns[:4]) == ["case", "status", "reason", "chunks"]
    assert list(cases.tensors) == list(gradients.groupby("case", sort=False).size())
    assert set(gradients.query("status != 'ok'").case) == set(cases.query("status == 'fail'").case)
    assert set(cases.dtype) == {"fp32"}
    run = json.loads((failing_run / "run.json").read_text())
    assert (run["format_version"], run["engine"], run["complete"]) == (3, "cpu", True)
    assert run["graph_sources"] == {"1.13.0": resolve("1.13.0").sha256}
    suite = ElementTree.parse(failing_run / "junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("9", "4")
    assert len(suite.findall("testcase/failure")) == 4
    for name in ("summary.md", "junit.xml", "report.html"):
        assert "CPU engine" in (failing_run / name).read_text(encoding="utf-8")


def test_a_failure_ends_with_a_command_that_runs_it_again(cli):
    first = cli("verify", *SMALL_FLAGS, *ONE_CASE, "--graph-source", "1.13")
    command = first.out.partition("\n\nchunks")[0].splitlines()[-1].split()
    assert (first.code, command[0]) == (1, "gradcheck")
    report = Path("reports/latest/report.html").read_bytes()
    assert cli(*command[1:]).out.partition("gradcheck")[0] == first.out.partition("gradcheck")[0]
    assert Path("reports/latest/report.html").read_bytes() == report


def test_foreign_text_stays_text(cli, tmp_path):
    source = wrapped(tmp_path, f"if layers == 1: raise ValueError({HOSTILE!r})", name="=1+1 <b>.py")
    flags = ("--chunks", "1", "--microbatches", "1", "--layers", "1,2")
    finished = cli("verify", *SMALL_FLAGS, *flags, "--graph-source", source, "--out", "out")
    assert "\x1b" not in finished.out
    assert "[bold]" in finished.out
    rows = read_csv("out/cases.csv")
    assert rows[0]["graph_source"] == "'=1+1 <b>.py"
    assert not any(cell.startswith(("=", "+", "-", "@")) for row in rows for cell in row.values())
    assert "<img src=x" in ElementTree.parse("out/junit.xml").find(".//error").get("message")
    summary = (tmp_path / "out/summary.md").read_text()
    assert not any(markup in summary for markup in ("<img", "<b>", "`a`", "[b](c)"))
    assert "<img" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def resave(path, style):
    rows = list(csv.reader(path.read_text(encoding="utf-8").splitlines()))
    options, encoding = {"lineterminator": "\r\n"}, "utf-8-sig"
    if style == "european":
        options["delimiter"], encoding = ";", "cp1252"
        rows = [[c.replace(".", ",") if c[:1].isdigit() else c for c in row] for row in rows]
    elif style == "unicode text":
        options["delimiter"], encoding = "\t", "utf-16"
    elif style == "excel":
        mangled = {"True": "TRUE", "False": "FALSE", "1.13.0": "1/13/2000", "0.0": "0"}
        rows = [
            ["Status of each case, run 1"],
            [],
            *([mangled.get(c, c) for c in row] for row in rows),
            [""] * 9,
        ]
    elif style == "sorted":
        rows = [row[::-1] for row in (rows[0], *sorted(rows[1:], reverse=True))]
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **options).writerows(rows)


@pytest.mark.parametrize("style", ["european", "unicode text", "excel", "sorted"])
def test_report_reads_what_a_spreadsheet_saved(cli, tmp_path, failing_run, style):
    saved = shutil.copytree(failing_run, tmp_path / "saved")
    (saved / "journal.jsonl").unlink()
    for name in ("cases.csv", "gradients.csv"):
        resave(saved / name, style)
    assert cli("report", saved, "--out", "again").code == 1
    for name in ("cases.csv", "gradients.csv"):
        again, original = (
            sorted(
                tuple(v for k, v in row.items() if k != "worst_tensor") for row in read_csv(path)
            )
            for path in (tmp_path / "again" / name, failing_run / name)
        )
        assert again == original


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("cases.csv", lambda text: text.replace(",fail,", ",pass,"), "but run.json says"),
        ("cases.csv", lambda text: text.replace(",fail,", ",broke,"), "line 6: status is 'broke'"),
        ("cases.csv", lambda text: text.replace("reason", "why"), "lacks the column 'reason'"),
        ("cases.csv", lambda text: "PK\x03\x04", "Save it as CSV"),
        ("gradients.csv", lambda text: text[: text.rindex("\n", 0, -1)], "Spreadsheets drop"),
        ("gradients.csv", lambda text: text.replace(",1,", ",1.000,"), "thousands or decimals"),
        ("run.json", lambda text: text.replace('version": 3', 'version": 99'), "Upgrade"),
        ("run.json", lambda text: "[]", "not a gradcheck run.json"),
    ],
)
def test_report_says_why_it_cannot_read(cli, tmp_path, failing_run, name, damage, message):
    saved = shutil.copytree(failing_run, tmp_path / "saved")
    (saved / "journal.jsonl").unlink()
    (saved / name).write_text(damaged := damage((saved / name).read_text()))
    finished = cli("report", saved, "--out", saved)
    assert (finished.code, message in finished.err) == (2, True), finished.err
    assert (saved / name).read_text() == damaged


@pytest.mark.parametrize(
    ("old", "new"), [('"fail"', '"broke"'), ('"chunks"', '"c"'), ("}\n", "\n")]
)
def test_a_damaged_journal_is_named_and_kept(cli, tmp_path, failing_run, old, new):
    journal = shutil.copytree(failing_run, tmp_path / "saved") / "journal.jsonl"
    journal.write_text(damaged := journal.read_text().replace(old, new))
    finished = cli("report", "saved")
    assert (finished.code, "journal.jsonl is damaged" in finished.err) == (2, True)
    assert journal.read_text() == damaged
