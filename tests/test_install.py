"""A clean install, outside the checkout, without TE, or beside an NGC container's torch and TE."""

import ast
import json
import os
import re
import shutil
import site
import sys
from pathlib import Path

import pytest

from gradcheck_harness.sources.files import GRAPH_PY, resolve
from gradcheck_harness.sources.releases import NEWEST_TESTED

from .helpers import ROOT, git, run, verdicts

NGC = {"torch": "2.9.0a0+145a3a7.nv25.10", "transformer_engine": "2.8.0+40c69e7"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new git repository, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("gradcheck_harness", "configs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "all"]):
        git(folder, *arguments)
    return folder


def new_python(folder, theirs):
    """Return a new Python that borrows our packages but TE, and has these besides."""
    assert run(sys.executable, "-m", "venv", "--without-pip", folder).code == 0
    [packages] = folder.glob("lib/python*/site-packages")
    (borrowed := folder / "borrowed").mkdir()
    for entry in (e for home in site.getsitepackages() for e in Path(home).glob("*")):
        if not re.match(r"_*(transformer_engine|gradcheck)", entry.name):
            (borrowed / entry.name).symlink_to(entry)
    (packages / "borrowed.pth").write_text(str(borrowed))
    for name, version in theirs.items():
        (info := packages / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (info / "RECORD").touch()
    if theirs:
        (graph := packages / GRAPH_PY).parent.mkdir(parents=True)
        graph.write_bytes(resolve("2.8.0").content)
        (packages / "transformer_engine/__init__.py").touch()
    return folder / "bin", packages


@pytest.mark.parametrize(("origin", "theirs"), [("wheel", {}), ("git", NGC)], ids=["wheel", "git"])
def test_an_install_runs_the_main_job_and_adds_nothing_else(tmp_path, repository, origin, theirs):
    binaries, packages = new_python(tmp_path / "env", theirs)
    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    python, target = binaries / "python", f"git+{repository.as_uri()}"
    pip = python, "-m", "pip"
    if origin == "wheel":
        assert (
            run(*pip, "wheel", "--no-deps", "--no-build-isolation", repository, **outside).code == 0
        )
        [target] = tmp_path.glob("*.whl")
    installed = run(*pip, "install", "--no-build-isolation", target, **outside)
    assert re.search(r"Successfully installed gradcheck.harness-\S+$", installed.out), installed

    sizes = ("--hidden-size", "32", "--seq-len", "8", "--steps", "1", "--chunks", "1")
    finished = run(binaries / "gradcheck", "verify", "--device", "cpu", *sizes, **outside)
    assert finished.code == 0, finished
    assert list(verdicts(tmp_path / "reports/latest").values()) == ["pass"] * 9
    about = json.loads((tmp_path / "reports/latest/run.json").read_text())
    assert (
        about["graph_sources"]["installed"] == resolve("2.8.0" if theirs else NEWEST_TESTED).sha256
    )
    assert ("the newest tested release" in finished.out) == (not theirs)
    assert (packages / "gradcheck_harness/known-defects.toml").exists()
    if theirs:
        assert "--gradcheck-config" in run(python, "-m", "pytest", "--help", **outside).out
    else:  # TE's bare wheel would break this
        assert run(python, "-c", "import peft", **outside).code == 0


def test_every_package_that_the_source_imports_is_declared():
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "gradcheck_harness").rglob("*.py"))
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    imported |= {n.module for n in nodes if isinstance(n, ast.ImportFrom) and not n.level}
    packages = {name.partition(".")[0] for name in imported} - {*sys.stdlib_module_names, "tomllib"}
    declared = re.findall(
        r'"([\w-]+)', (ROOT / "pyproject.toml").read_text().split("[project.s")[0]
    )
    packages -= {"triton"}  # it comes with a CUDA build of torch, which decides its version
    modules = {"pyyaml": "yaml", "megatron-core": "megatron"}
    assert packages <= {modules.get(name, name.replace("-", "_")) for name in declared}


def test_the_workflow_calls_ci_run():
    assert "run: .ci/run" in (ROOT / ".github/workflows/gradcheck.yml").read_text()
