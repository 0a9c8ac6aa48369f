"""What BASE and HEAD of `gradcheck diff` stand for, and what is checked of them without a GPU."""

import json
import sysconfig
import venv
import zipfile
from functools import partial
from pathlib import Path

import pytest

from gradcheck_harness import UsageError
from gradcheck_harness.cli.sides import read_sides
from gradcheck_harness.sources.files import GRAPH_PY, resolve
from gradcheck_harness.sources.releases import fetch_wheel

from .. import helpers
from .test_diff import OUT, TINY, changes, comment

UTILS = "transformer_engine/pytorch/utils.py"


def unpacked(folder, path=GRAPH_PY, old="", new=""):
    with zipfile.ZipFile(fetch_wheel("2.21.0")) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".py")])
    file = Path(folder, path)
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new, 1))
    return folder


@pytest.mark.parametrize(
    ("path", "old", "new", "target"),
    [
        (GRAPH_PY, "from .distributed ", "from .distributd ", "distributd.get_all_rng_states"),
        (UTILS, "def make_weak_ref", "def weak_ref", "utils.make_weak_ref"),
    ],
)
def test_an_import_that_the_package_cannot_satisfy_is_new(cli, path, old, new, target):
    finished = cli("diff", unpacked("base"), unpacked("head", path, old, new), *TINY)
    assert (finished.code, changes()) == (1, [("pass", "error", "new")])
    assert f"cannot import transformer_engine.pytorch.{target}" in finished.out
    assert ("origin in a changed line" in comment()) == (path == GRAPH_PY)


def test_an_import_of_a_stand_in_does_not_count_as_run(cli):
    added = "from . import make_graphed_callables as circular\nfrom .utils import make_weak_ref"
    head = unpacked("head", GRAPH_PY, "from .utils import make_weak_ref", added)
    assert cli("diff", "2.21.0", head, *TINY).code == 0
    assert "Of 1 changed statement, 0 ran." in comment()
    lone = Path(head, GRAPH_PY).rename("alone.py")
    assert cli("diff", "2.21.0", lone, *TINY).code == 0
    assert "Of 1 changed statement, 0 ran." in comment()
    assert "HEAD ran only the file alone.py." in comment()


def test_a_star_import_is_a_gap_of_the_emulation_and_no_break(cli, tmp_path):
    head = helpers.edited(tmp_path, "from .ops import Sequential", "from .ops import *")
    finished = cli("diff", "2.21.0", head, *TINY)
    assert (finished.code, changes()) == (3, [("pass", "error", "unchecked")])
    assert "cannot emulate `from transformer_engine.pytorch.ops import *`" in comment()


def test_a_file_that_does_not_run_is_still_read_as_python(cli):
    reworded = unpacked("reworded", UTILS, "import torch\n", "import torch  # for tensors\n")
    assert cli("diff", unpacked("base"), reworded, *TINY, "--strict").code == 0
    finished = cli("diff", "base", unpacked("head", UTILS, "import torch\n", "def (\n"), *TINY)
    assert (finished.code, f"{UTILS} in head is not valid Python" in finished.err) == (2, True)


def test_two_environments_that_share_one_installation_have_a_gap(cli, tmp_path):
    shared = unpacked(tmp_path / "shared")
    for name in "one", "two":
        venv.create(name, symlinks=True)
        site = Path(sysconfig.get_path("purelib", "venv", {"base": name}))
        (site / "shared.pth").write_text(str(shared))
    assert cli("diff", "one", "two", *TINY, "--strict").code == 3
    [gap] = json.loads((OUT / "run.json").read_text())["not_checked"]
    assert gap["text"].startswith("Both sides import the same installation")


@pytest.fixture
def commits(tmp_path, monkeypatch):
    """Enter a checkout whose `main` has fixed the founding bug since the branch `pr` left it."""
    monkeypatch.chdir(tmp_path)
    git, hashes = partial(helpers.git, tmp_path), {}

    def commit(name, path, content):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(content)
        git("add", path)
        git("commit", "--quiet", "-m", name)
        hashes[name] = git("rev-parse", "--short=10", "HEAD")

    git("init", "--quiet", "--initial-branch=main")
    commit("fork", GRAPH_PY, resolve("1.13.0").content)
    git("branch", "pr")
    git("branch", "old")
    commit("main", GRAPH_PY, resolve("2.21.0").content)
    git("tag", "v9")
    git("checkout", "--quiet", "pr")
    commit("pr", "notes.txt", b"")
    return hashes


@pytest.mark.parametrize(
    ("base", "head", "start"),
    [
        ("main", "pr", "fork"),
        ("main", ".", "fork"),
        (".@main", ".@{pr}", "fork"),
        ("old", "pr", "fork"),
        ("main", "old", "main"),
        ("v9", "pr", "main"),
        ("{main}", "pr", "main"),
        ("main~0", "pr", "main"),
        ("main", "2.21.0", "main"),
    ],
)
def test_only_a_branch_that_has_moved_on_is_read_at_the_fork(commits, base, head, start):
    sides = read_sides(base.format(**commits), head.format(**commits), None)
    assert sides.base == f".@{commits[start]}"


def test_a_worktree_forks_like_its_branch(commits, tmp_path):
    helpers.git(tmp_path, "worktree", "add", "--quiet", "--detach", "elsewhere", "pr")
    assert read_sides("main", "elsewhere", None).base == f".@{commits['fork']}"


def test_a_shallow_clone_is_refused_unless_base_is_a_hash(commits, tmp_path):
    depth = "--depth=1", "--no-single-branch"
    helpers.git(tmp_path, "clone", "--quiet", *depth, tmp_path.as_uri(), "shallow")
    with pytest.raises(UsageError, match=f"--unshallow.* give {commits['main']} as BASE"):
        read_sides("origin/main", "pr", Path("shallow"))
    assert read_sides(commits["main"], "pr", Path("shallow")).base == f"shallow@{commits['main']}"


def test_a_name_of_both_a_branch_and_a_folder_is_refused(commits, tmp_path):
    Path("old").mkdir()
    with pytest.raises(UsageError, match="both a path and a revision"):
        read_sides("main", "old", None)
    assert read_sides("main", "./old", None).head == "./old"
    sides = read_sides("main", ".@old", None)
    assert (sides.head, "already part of main" in sides.remarks[-1]) == (
        f".@{commits['fork']}",
        True,
    )


def test_a_branch_is_not_blamed_for_what_main_has_fixed_since(cli, commits):
    finished = cli("diff", "main", "pr", *helpers.ONE_CASE, *helpers.SMALL_FLAGS)
    assert (finished.code, changes()) == (0, [("fail", "fail", "same")])
    assert f"BASE is the commit {commits['fork']}, where HEAD forked from main" in comment()
    assert f"give {commits['main']} as BASE" in comment()
    assert f"The revision pr is the commit {commits['pr']}." in comment()
