"""A clean install, outside the checkout, beside a torch and a TE that must stay as they are."""

import os
import shutil
import site
import sys
from pathlib import Path

import pytest

from gradcheck_harness.sources.files import resolve

from .helpers import ROOT, run, verdicts

THEIRS = {"torch": "2.9.0a0+145a3a7.nv25.10", "transformer_engine": "2.8.0+40c69e7"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a new git repository, so that uncommitted work is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("gradcheck_harness", "configs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "all"]):
        assert run(*git, *arguments, cwd=folder).code == 0
    return folder


def container(folder):
    """Return a new Python that borrows our packages, and has NGC's pre-release version numbers."""
    assert run(sys.executable, "-m", "venv", "--without-pip", folder).code == 0
    [packages] = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    for name, version in THEIRS.items():
        (info := packages / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        (info / "RECORD").touch()
    (graph := packages / "transformer_engine/pytorch/graph.py").parent.mkdir(parents=True)
    graph.write_bytes(resolve("installed").content)
    (packages / "transformer_engine/__init__.py").touch()
    return folder / "bin", packages


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_runs_the_main_job_and_leaves_torch_and_te(tmp_path, repository, origin):
    binaries, packages = container(tmp_path / "env")
    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    pip, target = (binaries / "python", "-m", "pip"), f"git+{repository.as_uri()}"
    if origin == "wheel":
        assert run(*pip, "wheel", "--no-deps", repository, **outside).code == 0
        [target] = tmp_path.glob("*.whl")
    installed = run(*pip, "install", target, **outside)
    if "already installed" in installed.out:  # it sees the editable copy among our packages
        installed = run(*pip, "install", "--no-deps", "--ignore-installed", target, **outside)
    assert "Successfully installed gradcheck-harness-" in installed.out.replace("_", "-"), installed
    names = {path.name for path in packages.glob("*.dist-info") if "gradcheck" not in path.name}
    assert names == {f"{name}-{version}.dist-info" for name, version in THEIRS.items()}

    sizes = ("--hidden-size", "32", "--seq-len", "8", "--steps", "1")
    finished = run(binaries / "gradcheck", "verify", "--device", "cpu", *sizes, **outside)
    assert finished.code == 0, finished
    assert list(verdicts(tmp_path / "reports/latest").values()) == ["pass"] * 27
    home = run(
        binaries / "python", "-c", "import gradcheck_harness as g; print(g.__file__)", **outside
    )
    assert Path(home.out.strip()).parent == packages / "gradcheck_harness"
    assert (packages / "gradcheck_harness/known-defects.toml").exists()
    assert "--gradcheck-config" in run(binaries / "python", "-m", "pytest", "--help", **outside).out
