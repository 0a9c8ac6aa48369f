"""Whole packages and environments, with a toy TE whose one layer runs on emulated graphs."""

import sys
import sysconfig
import venv
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from gradcheck_harness.core.workload import make_case
from gradcheck_harness.process.sources import Sources
from gradcheck_harness.sources.files import GRAPH_PY, resolve
from gradcheck_harness.sources.packages import changed_paths, source_files
from gradcheck_harness.workloads.stack.project import TransformerEngine

from .. import helpers
from .test_diff import OUT, changes, comment

LINEAR = "transformer_engine/pytorch/linear.py"
LAYER = """import torch
from . import tex

class Linear(torch.nn.Linear):
    calls = 0

    def forward(self, hidden):
        out = super().forward(hidden)
        EDIT
        return out
"""
FAULT = "self.calls += 1\n        out = out * self.calls"
CASE = "--device", "cpu", "--model", "model.py:build", "--hidden-size", "32", "--seq-len", "8"
CASE += "--chunks", "1", "--microbatches", "1", "--layers", "1", "--steps", "2", "--jobs", "1"


def write_te(root, edit="pass", first_pass="pass"):
    """Write the toy. `first_pass` is what it does when it is tried on the extension."""
    files = {
        "transformer_engine/__init__.py": "",
        "transformer_engine/pytorch/__init__.py": f"def TransformerLayer(*_, **__):\n {first_pass}",
        "transformer_engine/pytorch/tex.py": "",
        "transformer_engine/common/gemm.cu": "",
        LINEAR: LAYER.replace("EDIT", edit),
        GRAPH_PY: resolve("2.21.0").content.decode(),
    }
    for path, text in files.items():
        Path(root, path).parent.mkdir(parents=True, exist_ok=True)
        Path(root, path).write_text(text)
    return Path(root)


@pytest.fixture(autouse=True)
def as_on_a_gpu(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(Sources, "has_gpu", True)
    monkeypatch.syspath_prepend(write_te(tmp_path / "site"))
    Path("model.py").write_text(
        "from transformer_engine.pytorch.linear import Linear\n"
        "def build(spec): return Linear(spec.hidden_size, spec.hidden_size, dtype=spec.dtype)"
    )


def test_a_fault_in_a_module_of_a_commit_is_new_and_the_checkout_is_left_alone(cli):
    git = partial(helpers.git, write_te("te"))
    git("init", "--quiet")
    for edit in "pass", f"{FAULT}\n        if out is None: print()":
        write_te("te", edit)
        git("add", ".")
        git("commit", "--quiet", "-m", "Edit")
    finished = cli("diff", "--checkout", "te", "HEAD~1", "HEAD", *CASE)
    assert (finished.code, changes()) == (1, [("pass", "fail", "new")]), finished
    assert f"origin in a changed line: {LINEAR}:10." in comment()
    assert "the eager numbers moved in 1 case" in comment().partition("\n")[0]
    assert comment().index("Broken by") < comment().index("Not checked")
    assert "the whole Python package of te@" in comment()
    assert git("status", "--porcelain", "--ignored") == ""


def test_an_environment_runs_its_own_te_and_not_that_on_pythonpath(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    venv.create("env", symlinks=True)
    assert "Transformer Engine is not installed in it" in cli("diff", "site", "env", *CASE).err
    site = Path(sysconfig.get_path("purelib", vars={"base": str(tmp_path / "env")}))
    write_te(site, "raise ValueError('planted')")
    (site / "others.pth").write_text("\n".join(filter(None, sys.path)))
    finished = cli("diff", "env/bin/python", "installed", *CASE)
    assert (finished.code, changes()) == (0, [("error", "pass", "fixed")]), finished
    assert "The eager run raised ValueError at linear.py:9" in comment()
    assert "BASE ran the whole environment env/bin/python." in comment()


def test_python_that_does_not_fit_the_extension_is_never_a_pass(cli):
    write_te("head", FAULT, first_pass="from . import tex; tex.new_kernel()")
    Path("lone.py").write_bytes(resolve("2.21.0").content)
    finished = cli("diff", "lone.py", "head", *CASE)
    assert (finished.code, changes()) == (3, [("pass", "pass", "same")]), finished
    assert "needs a build of its own" in comment().partition("\n")[0]
    assert "did not run: pytorch/__init__.py, pytorch/linear.py." in finished.out
    assert "(AttributeError at __init__.py:2: " in finished.out
    assert "build head into an environment of its own" in finished.out


def test_a_tree_with_the_compiled_sources_of_one_that_fits_is_not_rejected(tmp_path):
    for name in "broken", "working", "other":
        write_te(name, f"'{name}'")
    Path("other/transformer_engine/common/gemm.cu").write_text("// new")
    sources = Sources(tmp_path, "cuda")
    errors = {"broken": "TypeError", "other": "TypeError"}
    sources.try_on_extension(["broken", "working", "other"], errors.get)
    assert [sources[name].is_whole for name in sources.by_name] == [True, True, False]
    assert sources.unused_changes("working") == []
    assert sources.unused_changes("other") == [LINEAR, "transformer_engine/common/gemm.cu"]


def test_what_runs_is_the_copy_and_two_names_for_one_installation_are_told(tmp_path):
    venv.create("env", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": str(tmp_path / "env")}))
    (site / "shared.pth").write_text(str(tmp_path / "site"))
    pool, project = SimpleNamespace(sources=Sources(tmp_path, "cuda")), TransformerEngine()
    assert pool.sources[str(write_te("head"))].is_whole
    write_te("head", FAULT)
    head, env, installed = (
        project.version(pool, make_case({"graph_source": name}))
        for name in ("head", "env", "installed")
    )
    assert (b"+= 1" in head.files[LINEAR], b"+= 1" in head.running[LINEAR]) == (True, False)
    assert env.installation == installed.installation != head.installation


def test_every_input_of_the_build_counts_and_a_link_is_read_as_its_target(tmp_path):
    git = partial(helpers.git, write_te("te"))
    git("init", "--quiet")
    inputs = ["setup.py", "build_tools/cuda.py", "transformer_engine/common/gemm.inl"]
    Path("te/build_tools").mkdir()
    Path("te/transformer_engine/link.py").symlink_to("pytorch/tex.py")
    for digit in "12":
        for path in (*inputs, "transformer_engine/README.md"):
            Path("te", path).write_text(digit)
        git("add", ".")
        git("update-index", "--add", "--cacheinfo", f"160000,{digit * 40},3rdparty/cutlass")
        git("commit", "--quiet", "-m", "Edit")
    before, after, folder = (source_files(n, tmp_path) for n in ("te@HEAD~1", "te@HEAD", "te"))
    assert set(changed_paths(before, after)) == {*inputs, "3rdparty/cutlass"}
    assert changed_paths(after, folder) == []


def test_verify_runs_a_trees_python_and_lists_its_compiled_sources(cli):
    (write_te("head") / "transformer_engine/common/gemm.cu").write_text("// new")
    finished = cli("verify", "--graph-source", "head", *CASE, "--strict")
    assert (finished.code, "outside graph.py" in finished.out) == (3, False)
    assert "Only the Python of head ran" in finished.out
    assert "were not used: common/gemm.cu. To run its C++ and CUDA, build head" in finished.out


def test_a_changed_file_that_is_not_valid_python_is_named(cli):
    write_te("head")
    Path("head/transformer_engine/pytorch/unused.py").write_text("def")
    finished = cli("diff", "installed", "head", *CASE)
    assert (finished.code, "pytorch/unused.py in head is not valid" in finished.err) == (2, True)
    assert not (OUT / "comment.md").exists()
