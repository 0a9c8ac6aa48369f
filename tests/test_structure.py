"""The order of the packages is enforced, and an axis needs only a declaration and a use."""

import shutil
import sys

import pytest

from .helpers import COMMAND, ROOT, environment, read_csv, run


@pytest.fixture
def copy(tmp_path):
    for name in ("gradcheck_harness", "scripts"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("module", "line", "broken"),
    [
        ("judge/listing.py", "from ..sweep import balance", "only those after it BROKEN"),
        ("report/text.py", "from ..judge import compare", "import torch BROKEN"),
        ("sweep/worker.py", "from ..workloads.stack import loop", "known by name BROKEN"),
    ],
)
def test_lint_fails_on_an_import_against_the_order(copy, module, line, broken):
    pytest.importorskip("importlinter")
    assert "scripts/lint_imports.py" in run("make", "--dry-run", "lint").out
    with (copy / "gradcheck_harness" / module).open("a") as file:
        file.write(line)
    finished = run(
        sys.executable, "scripts/lint_imports.py", cwd=copy, env=environment(PYTHONPATH=copy)
    )
    assert (finished.code, broken in finished.out) == (1, True), finished


def test_a_new_axis_needs_a_declaration_and_a_use(copy):
    declaration = '    spoil: bool = axis(False, FLAG, "feature", "Spoil the graphed gradients")\n'
    edit(
        copy / "gradcheck_harness/core/case.py",
        "    workload: str",
        f"{declaration}    workload: str",
    )
    use = "        if case.spoil and graphs:\n            trained[0].grad *= 2\n"
    after = "        observer.after_step()\n"
    edit(copy / "gradcheck_harness/workloads/stack/training/loop.py", after, use + after)
    there = {"cwd": copy, "env": environment(PYTHONPATH=copy)}

    case = "c1-m1-l1-model:linear-hidden_size:32-seq_len:8-batch_size:1-bias:false-steps:1"
    shrunk = run(*COMMAND, "shrink", "--case", case, "--spoil", "--device=cpu", "--out=s", **there)
    assert (shrunk.code, "  --spoil false" in shrunk.out) == (1, True), shrunk
    assert read_csv(copy / "s/cases.csv")[0]["spoil"] == "True"
    assert ".grad *= 2" in (copy / "s/repro.py").read_text()
    assert ".grad *= 2" not in (copy / "s/control.py").read_text()
    code = """
from gradcheck_harness.cases.draw import random_cases
from scripts.axes_page import page
print(any(case.spoil for case, _ in zip(random_cases(0, {}), range(50))), "`spoil`" in page())
"""
    assert run(sys.executable, "-c", code, **there).out.split() == ["True", "True"]
