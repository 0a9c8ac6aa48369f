"""Check that the README and the tutorial work as shown, and that the docs match the code."""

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
from .workloads.script.scripts import alone

README = (ROOT / "README.md").read_text(encoding="utf-8")
CHANGELOG = ROOT / "CHANGELOG.md"
PAGES = {path: path.read_text(encoding="utf-8") for path in (ROOT / "docs").glob("*.md")}
TUTORIAL = PAGES[ROOT / "docs/tutorial.md"]
BROKEN, FIXED = ROOT / "examples/tutorial/broken.py", ROOT / "examples/tutorial/fixed.py"
COMMANDS = [
    line.partition("#")[0].strip()
    for block in re.findall(r"```sh\n(.*?)```", README, re.DOTALL)
    for line in block.splitlines()
]
QUICK = "--hidden-size 16 --seq-len 4 --warmups 1"  # faster, with the same verdicts
RUN_ELSEWHERE = {
    "make verify": ".ci/run",
    "make test": ".ci/run",
    "pip install .": "tests/test_install.py",
}


def test_the_readme_shows_what_its_first_example_prints(tmp_path):
    command, *shown = re.search(r"```console\n\$ (.*?)```", README, re.DOTALL)[1].splitlines()
    *words, flags = shlex.split(command)
    printed = run(*words, f"{flags} --device cpu --out {tmp_path} {QUICK}").out
    for line in filter(str.strip, (line.removesuffix("...") for line in shown)):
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


def test_the_tutorials_broken_script_fails_with_the_cause_shown():
    results = alone(BROKEN)
    [case] = results.cases.itertuples()
    assert (results.exit_code, case.status, case.cause) == (1, "fail", "rebound input")
    assert case.location == "broken.py:34"
    with pytest.raises(AssertionError) as raised:
        results.assert_verified()
    answer = re.search(r"  The runs first differ.*Fix: [^\n]*", str(raised.value), re.DOTALL)
    assert answer[0] in TUTORIAL


def test_the_tutorials_fixed_script_passes_without_a_gap():
    results = alone(FIXED, strict=True)
    results.assert_verified()
    [case] = results.cases.itertuples()
    assert case.reason.replace("A function of `graphs: bool`", "--eager") in TUTORIAL


def test_the_tutorial_quotes_its_scripts():
    broken, fixed = BROKEN.read_text(), FIXED.read_text()
    for excerpt in re.findall(r"```python\n(.*?)```", TUTORIAL, re.DOTALL):
        assert excerpt in broken
    old, new = re.search(r"```diff\n-(.*)\n\+(.*)\n```", TUTORIAL).groups()
    assert (
        broken.partition("import torch")[2].replace(old, new) == fixed.partition("import torch")[2]
    )


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES if f"](docs/{page.name}) |" not in README] == []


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
    assert names == set(re.findall(r"^## (.*)", page, re.MULTILINE))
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


def test_each_finding_has_a_section_under_its_name():
    findings = PAGES[ROOT / "docs/findings.md"]
    planned = load_plan(ROOT / "configs/known-defects.toml", {})
    names = {item.expected.reason.partition(":")[0] for item in planned if item.expected}
    assert names <= set(re.findall(r"^### (.*)", findings, re.MULTILINE))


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
