"""`diff`, `verify` and `bisect` on folders and commits of the toy Megatron."""

import shlex
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest

from gradcheck_harness.core.launch import Launch
from gradcheck_harness.core.workload import make_case
from gradcheck_harness.devices.machine import visible_gpus
from gradcheck_harness.workloads.megatron.jobs.fit import fit
from gradcheck_harness.workloads.megatron.jobs.job import Job
from gradcheck_harness.workloads.megatron.known_defects import KNOWN_DEFECTS
from gradcheck_harness.workloads.megatron.project import MegatronLM
from gradcheck_harness.workloads.megatron.running.entry import Entry
from gradcheck_harness.workloads.megatron.trees import snapshot_of

from ... import helpers
from ...search.test_diff import changes, comment

TOY = helpers.ROOT / "tests/data/toy_megatron"
TRAINING = "megatron/training/training.py"
JOB = "--device", "cpu", "--chunks", "1", "--microbatches", "2", "--layers", "1", "--pp-size", "1"
ROUNDS = "hidden = hidden.bfloat16().float()"


@pytest.fixture(autouse=True)
def checkout(cli):
    """Commit the toy, and then a fix of its defect input-always-bf16 with a line that is dead."""
    shutil.copytree(TOY, "lm", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.move("lm/transformer_engine", ".")
    git, file = partial(helpers.git, "lm"), Path("lm", TRAINING)
    git("init", "--quiet")
    fixed = file.read_text().replace(ROUNDS, "hidden = hidden.float()")
    for text in file.read_text(), fixed.replace('ValueError("planted")', "SystemExit"):
        file.write_text(text.replace("time.sleep(600)", f"time.sleep({len(text)})"))
        git("add", ".")
        git("commit", "--quiet", "-m", "Edit")
    return git


def test_a_fix_is_fixed_and_the_ranks_trace_the_changed_lines(cli, checkout):
    flags = "--megatron-flags=--fp32-residual-connection"
    finished = cli("diff", "--checkout", "lm", "HEAD~1", "HEAD", *JOB, flags)
    assert (finished.code, changes()) == (0, [("fail", "pass", "fixed")]), finished
    assert "known defect input-always-bf16" in comment()
    assert "Of 3 changed statements, 1 ran. The eager numbers are unchanged" in comment()
    assert f"@@ {TRAINING}\n+  103 time.sleep(" in comment()
    assert checkout("status", "--porcelain", "--ignored") == ""
    [command] = [line for line in comment().splitlines() if line.startswith("gradcheck verify")]
    assert "--entry" in shlex.split(command)


def test_its_reverse_is_new_with_its_origin_in_the_changed_line(cli):
    flags = "--megatron-flags=--fp32-residual-connection"
    finished = cli("diff", "lm", "lm@HEAD~1", *JOB, flags)
    assert (finished.code, changes()) == (1, [("pass", "fail", "new")]), finished
    assert f"origin in a changed line: {TRAINING}:" in comment()


def test_a_defect_of_both_sides_is_in_the_reports_and_vouches_for_no_line(cli):
    flags = "--megatron-flags=--fp32-residual-connection --fp8-format hybrid"
    helpers.git("lm", "checkout", "--quiet", "HEAD~1", "--", TRAINING)
    with Path("lm", TRAINING).open("a") as file:
        file.write("UNUSED = 1\n")
    finished = cli("diff", "lm@HEAD~1", "lm", *JOB, flags)
    assert (finished.code, changes()) == (0, [("fail", "fail", "same")]), finished
    counts = "1 same; 1 case failed on both sides; 1 changed line never ran"
    assert comment().startswith(f"### PARTLY VERIFIED: {counts}")
    assert "FP8" not in comment()
    [row] = helpers.read_csv("reports/diff/head/gradients.csv")
    assert (row["step"], row["status"]) == ("3", "mismatch")


@pytest.mark.parametrize("module", ["builders", "megatron.extra"])
def test_a_commit_cannot_import_a_file_that_only_the_working_directory_has(module, monkeypatch):
    Path("lm/megatron/__init__.py").unlink()
    monkeypatch.syspath_prepend("lm")
    root = snapshot_of("lm", Path()).root
    Path("lm", f"{module.replace('.', '/')}.py").touch()
    entry = Entry.of(make_case({"entry": "lm"}), Launch({}, (), 0, tree=str(root)))
    code = f"import sys; sys.path[:] = {entry.import_path}; import {module}"
    assert "ModuleNotFoundError" in helpers.run(sys.executable, "-c", code).err


def test_a_tree_does_not_stand_in_for_a_script_of_the_jobs_own():
    job = Job.from_text("--num-layers 4")
    job.script = "pretrain_vlm.py"
    assert "pretrain_vlm.py" in fit(job, entry="lm").job.unchecked


@pytest.mark.skipif(bool(visible_gpus()), reason="needs a machine without a GPU")
def test_a_tree_is_skipped_without_a_gpu_unless_the_cpu_was_chosen(cli):
    finished = cli("verify", "--entry", "lm", *JOB[2:])
    assert (finished.code, "Megatron needs a GPU" in finished.out) == (3, True), finished


def test_bisect_finds_the_commit_of_the_fix(cli, checkout):
    case = "--case=c1-m2-l1-pp_size:1", "--megatron-flags=--fp32-residual-connection"
    finished = cli("bisect", *case, "--device", "cpu", "--checkout", "lm")
    assert f"The fix came in {checkout('rev-parse', '--short=10', 'HEAD')}." in finished.out


def test_the_default_jobs_cover_each_kind_of_graphs_and_each_known_defect():
    project = MegatronLM()
    usual = project.plan(helpers.ROOT / f"configs/{project.usual_config}.toml", {}, "lm")
    assert {case.impl for case in usual} == {"transformer_engine", "local", "full_iteration"}
    defects = {defect.name for defect in KNOWN_DEFECTS if not defect.fixed_in}
    assert len(project.known_defect_cases("lm")) == len(defects)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["diff", "lm", "lm@HEAD~1", "--device", "cpu"], "needs an NVIDIA GPU"),
        (["diff", "0.21.0", "lm"], "0.21.0 is no folder or commit of Megatron-LM"),
        (["diff", ".", "lm"], "are Transformer Engine and Megatron-LM"),
        (["diff", "lm", "lm@nowhere"], "nowhere"),
        (["diff", "lm", "lm", "--entry", "lm"], "Remove --entry"),
        (["verify", "--entry", "transformer_engine"], "no folder or commit with megatron/core"),
        (["verify", "--graph-source", "lm"], "Megatron-LM is given as --entry"),
    ],
)
def test_bad_input(cli, arguments, words):
    finished = cli(*arguments)
    assert (finished.code, words in finished.err) == (2, True), finished
