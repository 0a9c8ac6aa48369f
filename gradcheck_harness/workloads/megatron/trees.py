"""Running the Megatron of a folder or a commit, which `--entry` may name in place of a script."""

import subprocess
import sys
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from ...core.errors import UsageError
from ...core.values import read_path
from ...core.workload import TreeCopy
from ...sources.trees import holds, read_tree, snapshot

MARKER = "megatron/core/__init__.py"
"""A file that every tree of Megatron-LM has."""
PARTS = ("megatron", "*.py")
"""What a job needs of a tree: the package, and the training scripts beside it."""
SCRIPT = "pretrain_gpt.py"
"""A tree without this script, such as an unpacked wheel, runs under the built-in one."""
HELPER_FOLDER = "megatron/core/datasets"
"""Where a checkout compiles its dataset helper."""


def is_script(entry: str) -> bool:
    """Return whether a value of the axis `entry` is a training script, and not a tree."""
    return entry.endswith(".py")


def is_checkout(folder: Path) -> bool:
    """Return whether a folder is a tree of Megatron-LM, and not a place of installed packages."""
    return (folder / MARKER).exists() and not any(folder.glob("*.dist-info"))


def read_entry(text: str, folder: Path) -> str:
    """Parse a value of the axis `entry`."""
    entry = read_path(text, folder)
    if not is_script(entry) and not _is_tree(entry, Path.cwd()):
        raise UsageError(
            f"{text!r} is not a Python file, and no folder or commit with {MARKER}. Give a path "
            "such as fork/pretrain_gpt.py, a checkout of Megatron-LM, or CHECKOUT@REVISION."
        )
    return entry


@cache  # Planning a grid parses the value many times.
def _is_tree(name: str, folder: Path) -> bool:
    return holds(name, folder, MARKER)


def snapshot_of(name: str, folder: Path) -> TreeCopy:
    """Copy a tree, and compile its Python once. Otherwise every protected rank would do that."""
    files = read_tree(name, folder, PARTS, ["setup.py"])
    if f"{HELPER_FOLDER}/Makefile" in files:  # The folder's own build may be out of date.
        files = {
            p: text for p, text in files.items() if not fnmatchcase(p, f"{HELPER_FOLDER}/*.so")
        }
    # As a namespace package, the copy would be filled up from any other Megatron on the path.
    root = snapshot({"megatron/__init__.py": b""} | files, {})
    command = sys.executable, "-m", "compileall", "-j0", str(root)
    subprocess.run(command, cwd=root.parent, capture_output=True, check=False)
    return TreeCopy(root, files)
