"""The order of the packages is enforced, and an axis needs only a declaration and a use."""

import ast
import re
import shutil
import sys
from functools import partial

import pytest

from .helpers import COMMAND, ROOT, environment, read_csv, run


@pytest.fixture
def copy(tmp_path):
    for name in ("gradcheck_harness", "scripts"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / ".importlinter", tmp_path)
    return tmp_path


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("module", "line", "broken"),
    [
        ("judge/listing.py", "from ..process import balance", "only those after it BROKEN"),
        ("report/text.py", "from ..judge import compare", "import torch BROKEN"),
        ("process/worker.py", "from ..workloads.stack import case", "only those after it BROKEN"),
        ("workloads/megatron/trainer.py", "from ..script import case", "imports another BROKEN"),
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


def test_lint_fails_on_a_line_that_asks_for_a_workload(copy):
    assert "scripts.lint_workloads" in run("make", "--dry-run", "lint").out
    lint = partial(run, sys.executable, "-m", "scripts.lint_workloads", cwd=copy)
    assert lint().code == 0
    lines = "kind = 'megatron'", "case.workload != other", "result.settings.get('command')"
    (copy / "gradcheck_harness/report/breach.py").write_text("\n".join(lines))
    finished = lint()
    assert (finished.code, set(re.findall(r"breach.py:(\d)", finished.err))) == (1, set("123"))


FEWER_STEPS = """
from dataclasses import replace
from gradcheck_harness.core.reference import Reference

class Short(Reference):
    name = "short"
    def applies_to(self, case): return case.seed == 1
    def case_for(self, case): return replace(case, steps=2)
"""


def test_a_new_workload_and_a_new_reference_each_need_one_line_elsewhere(copy):
    toy = shutil.copytree(
        ROOT / "tests/data/toy_workload", copy / "gradcheck_harness/workloads/toy"
    )
    line = '    "toy": "gradcheck_harness.workloads.toy.workload:ToyWorkload",\n'
    edit(copy / "gradcheck_harness/core/catalog.py", '    "script":', f'{line}    "script":')
    (toy / "short.py").write_text(FEWER_STEPS)
    with (toy / "workload.py").open("a") as file:
        file.write("    from .short import Short; references = (Short(), *Workload.references)\n")
    flags = "--workload=toy", "--factor=1,2", "--seed=0,1", "--device=cpu", "--out=out"
    finished = run(*COMMAND, "verify", *flags, cwd=copy, env=environment(PYTHONPATH=copy))
    rows = {row["case"]: row["cause"] for row in read_csv(copy / "out/cases.csv")}
    assert rows == {
        "toy": "",
        "toy-factor:2": "param_grad scaled",
        "toy-seed:1": "other steps",
        "toy-seed:1-factor:2": "param_grad scaled",
    }, finished


def test_a_new_axis_needs_a_declaration_and_a_use(copy):
    declaration = '    spoil: bool = axis(False, FLAG, "feature", "Spoil the graphed gradients")\n'
    edit(
        copy / "gradcheck_harness/workloads/stack/case.py",
        "    retain_graph: bool",
        f"{declaration}    retain_graph: bool",
    )
    use = "        if case.spoil and self.graphs:\n            self.trained[0].grad *= 2\n"
    after = "        self.observer.after_step()\n"
    edit(copy / "gradcheck_harness/workloads/stack/training/loop.py", after, use + after)
    there = {"cwd": copy, "env": environment(PYTHONPATH=copy)}

    case = "c1-m1-l1-model:linear-hidden_size:32-seq_len:8-batch_size:1-bias:false-steps:1"
    shrunk = run(*COMMAND, "shrink", "--case", case, "--spoil", "--device=cpu", "--out=s", **there)
    assert (shrunk.code, "  --spoil false" in shrunk.out) == (1, True), shrunk
    assert read_csv(copy / "s/cases.csv")[0]["spoil"] == "True"
    assert ".grad *= 2" in (copy / "s/repro.py").read_text()
    assert ".grad *= 2" not in (copy / "s/control.py").read_text()
    code = """
from gradcheck_harness.workloads.stack.hunt.draw import random_cases
from scripts.axes_page import page
print(any(case.spoil for case, _ in zip(random_cases(0, {}), range(50))), "`spoil`" in page())
"""
    assert run(sys.executable, "-c", code, **there).out.split() == ["True", "True"]


def test_each_public_method_has_a_docstring_or_overrides_one_that_has():
    files = (ROOT / "gradcheck_harness").rglob("*.py")
    classes = [
        node
        for file in files
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    ]
    methods = [(c, m) for c in classes for m in c.body if isinstance(m, ast.FunctionDef)]
    documented = {method.name for _, method in methods if ast.get_docstring(method)}
    bare = [
        f"{owner.name}.{method.name}"
        for owner, method in methods
        if not (method.name.startswith("_") or ast.get_docstring(method))
        and not (owner.bases and method.name in (*documented, "forward", "format_options"))
    ]
    assert bare == []
    assert len({node.name for node in classes}) == len(classes), "Two classes share a name."


def test_no_two_files_import_each_other():
    graph = pytest.importorskip("grimp").build_graph("gradcheck_harness", cache_dir=None)
    imported = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert [(a, b) for a in imported for b in imported[a] if a in imported[b]] == []
