"""Installing the package with pip, and the set-up that `make` does in a clone."""

import ast
import json
import os
import re
import shutil
import site
import sys
from pathlib import Path

import pytest

from gradcheck_harness import __version__
from gradcheck_harness.sources.files import GRAPH_PY, resolve
from gradcheck_harness.sources.releases import NEWEST_TESTED

from .helpers import ROOT, git, run, verdicts

NGC = {"torch": "2.9.0a0+145a3a7.nv25.10", "transformer_engine": "2.8.0+40c69e7"}
TINY_CASE = "c1-m1-l1-hidden_size:32-seq_len:8-steps:1"
NOT_ON_A_GPU_MACHINE = "yaml|ruff|mypy|playwright|expecttest|hatchling|uv|peft|transformers"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new git repository, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("gradcheck_harness", "configs", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "Makefile", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "all"]):
        git(folder, *arguments)
    return folder


def outside(folder, **variables):
    """Return the arguments that make `run` start in a folder, without this checkout on its path."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "MAKE"))}
    inherited.pop("TEST_GROUP", None)
    return {"cwd": folder, "env": inherited | variables}


def new_python(folder, theirs, without="gradcheck"):
    """Create a Python with our packages, except TE, the harness and those that `without` matches.

    `theirs` maps the names of further packages, which only seem installed, to their versions.
    Return the new Python's `bin` and `site-packages` folders.
    """
    assert run(sys.executable, "-m", "venv", "--without-pip", folder).code == 0
    [packages] = folder.glob("lib/python*/site-packages")
    (borrowed := folder / "borrowed").mkdir()
    for entry in (e for home in site.getsitepackages() for e in Path(home).glob("*")):
        if not re.match(rf"_*(transformer_engine|gradcheck|{without})", entry.name):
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
def test_an_install_adds_nothing_else_and_its_commands_work(tmp_path, repository, origin, theirs):
    binaries, packages = new_python(tmp_path / "env", theirs)
    there = outside(tmp_path)
    python, target = binaries / "python", f"git+{repository.as_uri()}"
    pip = python, "-m", "pip"
    if origin == "wheel":
        assert (
            run(*pip, "wheel", "--no-deps", "--no-build-isolation", repository, **there).code == 0
        )
        [target] = tmp_path.glob("*.whl")
    installed = run(*pip, "install", "--no-build-isolation", target, **there)
    assert re.search(r"Successfully installed gradcheck.harness-\S+$", installed.out), installed

    gradcheck = binaries / "gradcheck"
    finished = run(gradcheck, "verify", "--device", "cpu", "--case", TINY_CASE, **there)
    assert finished.code == 0, finished
    assert list(verdicts(tmp_path / "reports/latest").values()) == ["pass"]
    about = json.loads((tmp_path / "reports/latest/run.json").read_text())
    assert (
        about["graph_sources"]["installed"] == resolve("2.8.0" if theirs else NEWEST_TESTED).sha256
    )
    assert ("the newest tested release" in finished.out) == (not theirs)
    assert (packages / "gradcheck_harness/known-defects.toml").exists()

    script = shutil.copy(ROOT / "tests/data/scripts/plain_update.py", tmp_path)
    finished = run(gradcheck, "run", "--device=cpu", "--steps=2", "--", python, script, **there)
    assert finished.code == 0, finished
    assert list(verdicts(tmp_path / "reports/run").values()) == ["pass"]

    job = shutil.copy(ROOT / "examples/megatron_job.sh", tmp_path)
    finished = run(gradcheck, "megatron", job, "--plan", **there)
    assert (finished.code, "Fitted to 4 ranks" in finished.out) == (0, True), finished

    if theirs:
        assert "--gradcheck-config" in run(python, "-m", "pytest", "--help", **there).out
    else:  # TE's wheel, installed without its kernels, would break this import.
        assert run(python, "-c", "import peft", **there).code == 0


def test_make_installs_nothing_on_an_offline_gpu_machine(tmp_path, repository):
    clone = shutil.copytree(repository, tmp_path / "clone")
    binaries, _ = new_python(tmp_path / "env", {}, without=NOT_ON_A_GPU_MACHINE)
    offline = outside(clone, PIP_NO_INDEX="1", PYTHON=str(binaries / "python"))
    for target, arguments in ("verify", "--help"), ("test", "-m gpu --version"):
        finished = run("make", target, f"ARGS={arguments}", **offline)
        assert finished.code == 0, finished
    assert not (clone / ".venv").exists()


def test_only_missing_packages_are_installed(tmp_path, repository):
    binaries, _ = new_python(tmp_path / "env", NGC, without="torch|typer|hypothesis")
    code = "from scripts.python import missing; print(*missing('gpu-test'))"
    finished = run(binaries / "python", "-B", "-c", code, **outside(repository))
    names = [re.split("[>=]", requirement)[0] for requirement in finished.out.split()]
    assert names == ["typer", "hypothesis"], finished


def test_the_version_is_the_newest_in_the_changelog():
    assert re.findall(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == __version__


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


def test_the_workflow_calls_ci_run_and_the_gpu_tests():
    workflow = (ROOT / ".github/workflows/gradcheck.yml").read_text()
    assert "run: .ci/run" in workflow
    assert re.search(r'run: make test .*ARGS="-m gpu"', workflow)
