"""`gradcheck diff` on copies of the installed TE and Megatron."""

import json
import os
import sys
import sysconfig
import venv
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.diff import FAULT_IN_LINEAR, MEGATRON_FIXES, make_tree
from gradcheck_harness.sources.files import installed_file
from gradcheck_harness.sources.releases import fetch_wheel

from ..helpers import read_csv

pytestmark = pytest.mark.gpu
TE, OUT = "transformer_engine", Path("reports/diff")
CASES = "--chunks", "1", "--microbatches", "2", "--layers", "1", "--recipe", "none,delayed"
FEW = *CASES, "--jobs", "2"
HARMLESS = FAULT_IN_LINEAR._replace(new=FAULT_IN_LINEAR.new.replace("out * 1.25", "out.clone()"))
# A checkout of Megatron-LM 0.21, for its pretrain_gpt.py. Without it, the built-in script runs.
SCRIPTS = os.environ.get("MEGATRON_SCRIPTS", "")


def compare(cli, *arguments):
    finished = cli("diff", *arguments)
    print(finished.out, finished.err)
    changes = [row["change"] for row in read_csv(OUT / "diff.csv")]
    return finished.code, changes, (OUT / "comment.md").read_text()


def trees(tmp_path, *edits):
    return make_tree(tmp_path / "base", TE), make_tree(tmp_path / "head", TE, edits)


def test_a_fault_in_a_module_is_new_and_has_its_origin_in_the_changed_line(cli, tmp_path):
    code, changes, comment = compare(cli, *trees(tmp_path, FAULT_IN_LINEAR), *FEW)
    assert (code, changes) == (1, ["new", "new"])
    assert ("(Linear)" in comment, "out = out * 1.25" in comment) == (True, True)
    assert f"origin in a changed line: {FAULT_IN_LINEAR.path}" in comment


def test_its_reverse_is_fixed(cli, tmp_path):
    code, changes, _ = compare(cli, *reversed(trees(tmp_path, FAULT_IN_LINEAR)), *FEW)
    assert (code, changes) == (0, ["fixed", "fixed"])


def test_a_harmless_edit_of_a_module_is_verified_and_its_lines_have_run(cli, tmp_path):
    code, _, comment = compare(cli, *trees(tmp_path, HARMLESS), *FEW, "--strict")
    assert (code, comment.startswith("### VERIFIED: 2 same\n")) == (0, True)
    assert "Of 2 changed statements, 2 ran. The eager numbers are unchanged" in comment


def test_the_default_cases_raise_no_false_alarm_although_known_defects_fail(cli, tmp_path):
    code, changes, comment = compare(cli, *trees(tmp_path, HARMLESS), "--strict")
    assert (code, set(changes)) == (0, {"same"})
    assert "cases failed in the same way on both sides" in comment


def test_an_edit_that_both_runs_feel_moves_the_eager_numbers(cli, tmp_path):
    edit = FAULT_IN_LINEAR._replace(new=FAULT_IN_LINEAR.new.replace("is_graph_capturing()", "True"))
    _, _, comment = compare(cli, *trees(tmp_path, edit), *FEW)
    assert comment.startswith("### PARTLY VERIFIED: 2 same; the eager numbers moved in 2 cases")


def environment(folder, *edits):
    """Make an environment with its own copy of TE, which finds all other packages where we do."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    make_tree(site, TE, edits)
    installed = installed_file().parents[2]
    for library in (installed / TE).rglob("*transformer_engine*.so"):
        (site / library.relative_to(installed)).symlink_to(library)
    if (cuda := Path(sysconfig.get_path("purelib"), "nvidia")).exists():
        (site / "nvidia").symlink_to(cuda)  # TE looks for CUDA's libraries only there.
    (site / "others.pth").write_text("\n".join(filter(None, sys.path)))
    return folder


def test_two_environments_with_the_same_te_are_the_same(cli, tmp_path):
    sides = environment(tmp_path / "one"), environment(tmp_path / "two") / "bin/python"
    code, changes, comment = compare(cli, *sides, *FEW, "--strict")
    assert (code, changes, "the whole environment two" in comment) == (0, ["same", "same"], True)


def test_an_environment_with_the_fault_is_new(cli, tmp_path):
    sides = environment(tmp_path / "one"), environment(tmp_path / "two", FAULT_IN_LINEAR)
    code, changes, comment = compare(cli, *sides, *FEW)
    assert (code, changes, "origin in a changed line" in comment) == (1, ["new", "new"], True)


def test_the_python_of_another_release_does_not_fit_and_the_answer_says_what_to_build(
    cli, tmp_path
):
    with zipfile.ZipFile(fetch_wheel("2.19.0")) as wheel:
        wheel.extractall(tmp_path / "old")
    code, _, comment = compare(cli, "installed", "old", *FEW)
    assert (code, "does not fit the installed compiled extension" in comment) == (3, True)
    assert "pip install --no-build-isolation" in comment


def test_verify_and_bisect_run_a_whole_package(cli, tmp_path):
    base, head = trees(tmp_path, FAULT_IN_LINEAR)
    case = "--case", "c1-m2-l1", "--jobs", "2"
    found = cli("bisect", *case, "--graph-source", f"{base},{head}")
    assert "The case passes up to base and fails from head." in found.out, found
    assert cli("verify", *case, "--graph-source", head).code == 1


@pytest.mark.skipif(not find_spec("megatron"), reason="needs the extra `megatron`")
@pytest.mark.parametrize(("change", "code"), [("fixed", 0), ("new", 1)])
def test_the_fixes_of_two_defects_of_megatron(cli, tmp_path, change, code):
    Path("jobs.toml").write_text("""
        [[grid]]
        megatron_flags = "--fp32-residual-connection"
        [[grid]]
        graph_impl = "full_iteration"
        dtype = "fp16"
        megatron_flags = "--loss-scale-window 3"
    """)
    sides = (
        make_tree(tmp_path / "released", "megatron", (), SCRIPTS),
        make_tree(tmp_path / "mended", "megatron", MEGATRON_FIXES.values(), SCRIPTS),
    )
    small = "--chunks", "1", "--microbatches", "4", "--pp-size", "1"
    found = compare(cli, *(sides if change == "fixed" else sides[::-1]), "jobs.toml", *small)
    assert found[:2] == (code, [change] * 2)
    assert all(f"known defect {name}" in found[2] for name in MEGATRON_FIXES)
    if change == "fixed":
        assert json.loads((OUT / "run.json").read_text())["moved_numbers"] == []
        assert "Of 2 changed statements, 2 ran." in found[2]
