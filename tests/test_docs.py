"""The README's commands run, and the docs name all that exists and nothing that does not."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import get_args

import pytest

from gradcheck_harness.core.catalog import all_axes
from gradcheck_harness.core.config import load_plan
from gradcheck_harness.core.gaps import GapKind
from gradcheck_harness.core.ids import parse_id
from gradcheck_harness.report.tables import CASE_COLUMNS, GRADIENT_COLUMNS
from scripts import axes_page

from .helpers import ROOT, run, shipped

README = (ROOT / "README.md").read_text(encoding="utf-8")
CHANGELOG = ROOT / "CHANGELOG.md"
PAGES = {path: path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md")}
COMMANDS = [
    line.partition("#")[0].strip()
    for block in re.findall(r"```sh\n(.*?)```", README, re.DOTALL)
    for line in block.splitlines()
]
QUICK = "--hidden-size 16 --seq-len 4 --warmups 1"  # which changes no verdict
RUN_ELSEWHERE = {
    "make verify": ".ci/run",
    "make test": ".ci/run",
    "pip install .": "tests/test_install.py",
}


def test_the_readme_shows_what_its_first_example_prints(tmp_path):
    command, *shown = re.search(r"```console\n\$ (.*?)```", README, re.DOTALL)[1].splitlines()
    *words, flags = shlex.split(command)
    printed = run(*words, f"{flags} --device cpu --out {tmp_path} {QUICK}").out
    for line in filter(lambda line: line != "...", shown):
        # The last digit of an error depends on the processor.
        pattern = re.sub(r"0\\\.\d+", r"[\\d.]+", re.escape(line.rstrip()))
        assert re.search(pattern, printed), line


@pytest.mark.parametrize("command", [c for c in COMMANDS if c not in RUN_ELSEWHERE])
def test_readme_command(cli, tmp_path, monkeypatch, command):
    program, *arguments = shlex.split(command)
    assert program == "gradcheck"
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    has_axes = arguments[0] in ("verify", "shrink", "bisect", "diff")
    finished = cli(*arguments, *QUICK.split() * has_axes)
    assert finished.code == (1 if arguments[0] in ("shrink", "bisect") else 0), finished


def test_ci_runs_the_make_commands():
    assert {"make verify", "make test"} <= set((ROOT / ".ci/run").read_text().splitlines())


def test_the_references_are_complete():
    assert PAGES[axes_page.PAGE] == axes_page.page(), "Run `make docs`."
    reports = PAGES[ROOT / "docs/reports.md"]
    for column in {*CASE_COLUMNS, *GRADIENT_COLUMNS} - set(all_axes()):
        assert f"`{column}`" in reports
    assert [kind for kind in get_args(GapKind) if f"`{kind}`" not in reports] == []


def test_each_defect_of_megatron_has_a_known_job_and_a_command_that_plans(cli):
    page = PAGES[ROOT / "docs/megatron-defects.md"]
    reasons = [item.expected.reason for item in shipped("megatron-known") if item.expected]
    names = {reason.partition(":")[0] for reason in reasons if ":" in reason}
    assert names | {"Without graphs"} == set(re.findall(r"^## (.*)", page, re.MULTILINE))
    for flags in re.findall(r"^gradcheck megatron (-- .*)", page, re.MULTILINE):
        assert cli("megatron", "--plan", "--strict", *flags.split()).code == 0


def test_each_finding_has_a_command_that_a_config_holds_to_account():
    configs = [ROOT / f"configs/{name}.toml" for name in ("known-defects", "upstream-reports")]
    listed = [item for config in configs for item in load_plan(config, {}) if item.expected]
    commands = re.findall(r"--case (c\d\S+)", PAGES[ROOT / "docs/findings.md"])
    documented = set(map(parse_id, commands))
    assert {case for case in documented if not case.own_model} <= {item.case for item in listed}
    reasons = {item.expected.reason for item in listed}
    assert {item.expected.reason for item in listed if item.case in documented} == reasons


def test_each_finding_has_a_section_under_its_name_and_keeps_its_letter():
    findings = PAGES[ROOT / "docs/findings.md"]
    planned = load_plan(ROOT / "configs/known-defects.toml", {})
    names = {item.expected.reason.partition(":")[0] for item in planned if item.expected}
    assert names <= set(re.findall(r"^### (.*)", findings, re.MULTILINE))
    assert sorted(re.findall(r"\| ([A-Z]) \|$", findings, re.MULTILINE)) == list("ABCDEFGHIJKLM")


def test_links_lead_somewhere():
    for path, text in {
        ROOT / "README.md": README,
        CHANGELOG: CHANGELOG.read_text(),
        **PAGES,
    }.items():
        for file, section in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            target = path.parent / file if file else path
            assert target.exists(), (path.name, file)
            if section:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = [
                    re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles
                ]
                assert section in anchors, (path.name, file, section)
