"""Finds changes to Transformer Engine's source files other than graph.py.

Of a checkout or a wheel, only graph.py is run. A change to any other file is therefore not checked,
and the reports say so. Throughout, `name` is a value of the `graph_source` axis, and `folder` is
the folder that its path is relative to.
"""

import hashlib
import re
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ..core.values import RELEASE
from .files import GRAPH_PY, git, installed_file
from .releases import NEWEST_TESTED, fetch_wheel

_PARTS = ("transformer_engine/pytorch/", "transformer_engine/common/")
_SOURCE_FILES = (
    ".py",
    ".c",
    ".cc",
    ".cpp",
    ".cu",
    ".cuh",
    ".h",
    ".hpp",
    ".cmake",
    "CMakeLists.txt",
)
_COMPILED = "possibly its C++ and CUDA sources"
_MISSING_NAME = re.compile(
    r"(?:(?<!'NoneType' object )has no attribute|cannot import name|unexpected keyword argument)"
    r" '(\w+)'"
)
_MISSING_MODULE = re.compile(r"No module named '([\w.]+)'")


@dataclass(frozen=True)
class _File:
    """A source file, which is compared by its hash and can be read on demand."""

    blob: str
    """The hash that git gives the file's content."""
    read: Callable[[], bytes] = field(compare=False)


Files = dict[str, _File]
"""Python, C++, CUDA and CMake source files, keyed by their paths from the root of a checkout."""


def unused_changes(name: str, folder: Path) -> Files:
    """Return the files, except graph.py, that differ from the installed TE's.

    There are none unless `name` is the user's own checkout or wheel.
    """
    if name in ("installed", "torch") or RELEASE.fullmatch(name):
        return {}
    theirs = {path: file for path, file in _files(name, folder).items() if path != GRAPH_PY}
    theirs, ours = _comparable_with_build(theirs, _files("installed", folder) if theirs else {})
    paths = _nearest_first(path for path, file in theirs.items() if ours.get(path) != file)
    return {path: theirs[path] for path in paths}


def file_needed(name: str, folder: Path, message: str) -> str | None:
    """Return the changed file that has the name or module which an exception reports as missing.

    For example, graph.py may call a function that the user's change adds to another file, which is
    not run. Return None if no changed file has the name, or if the installed TE has the name
    anywhere. The exception is then an error in graph.py itself.
    """
    if module := _MISSING_MODULE.search(message):
        stem = module[1].replace(".", "/")
        prefixes = f"{stem}.py", f"{stem}/"
        return next(
            (path for path in unused_changes(name, folder) if path.startswith(prefixes)), None
        )
    if not (missing := _MISSING_NAME.search(message)):
        return None
    word = re.compile(rf"\b{missing[1]}\b".encode())

    def first_with_word(files: Files) -> str | None:
        return next((path for path, file in files.items() if word.search(file.read())), None)

    found = first_with_word(unused_changes(name, folder))
    return found if found and not first_with_word(_files("installed", folder)) else None


def changes_between(base: str, head: str, folder: Path) -> list[str]:
    """Return the paths of the files, except graph.py, that differ between two sources.

    The list is empty if either source is a lone file, without a package around it.
    """
    before, after = _files(base, folder), _files(head, folder)
    if _is_built(base) or _is_built(head):
        before, after = _comparable_with_build(before, after)
    paths = (before.keys() | after.keys()) - {GRAPH_PY} if before and after else ()
    return _nearest_first(path for path in paths if before.get(path) != after.get(path))


def _is_built(name: str) -> bool:
    return name == "installed" or bool(RELEASE.fullmatch(name)) or name.endswith(".whl")


def _comparable_with_build(left: Files, right: Files) -> tuple[Files, Files]:
    """Prepare two sets of files for comparison, of which at least one is a built package.

    A built package has no C++ or CUDA sources, so only Python files can be compared. If the other
    set has such sources, the single entry `_COMPILED` stands for all of them.
    """
    if all(map(_has_compiled_sources, (left, right))):  # An editable install keeps its sources.
        return left, right

    def comparable(files: Files) -> Files:
        python = {path: file for path, file in files.items() if path.endswith(".py")}
        return python | {_COMPILED: _file(b"")} if _has_compiled_sources(files) else python

    return comparable(left), comparable(right)


def _has_compiled_sources(files: Files) -> bool:
    return any(path.endswith((".cpp", ".cu")) for path in files)


def _nearest_first(paths: Iterable[str]) -> list[str]:
    """Sort paths so that the files nearest to graph.py come first."""
    return sorted(paths, key=lambda path: (not path.startswith(_PARTS[0]), path.count("/"), path))


def _files(name: str, folder: Path) -> Files:
    """Return the source files of the package around a graph.py, or none if there is no package."""
    if name == "torch":
        return {}
    if name == "installed" and (installed := installed_file()):
        return _in_folder(installed.parents[2])
    if name == "installed" or RELEASE.fullmatch(name):
        return _in_wheel(fetch_wheel(NEWEST_TESTED if name == "installed" else name))
    path = folder / name
    checkout, _, revision = name.rpartition("@")
    if not path.exists():
        tree = git(folder / checkout, "ls-tree", "-r", "--end-of-options", revision, "--", *_PARTS)
        entries = (line.split(maxsplit=3) for line in tree.decode(errors="replace").splitlines())
        read = partial(git, folder / checkout, "cat-file", "blob")
        return {
            file: _File(blob, partial(read, blob))
            for _, _, blob, file in entries
            if _is_source(file)
        }
    if path.suffix in (".whl", ".zip"):
        return _in_wheel(path)
    # The path names the checkout's root, graph.py itself, or a folder between the two.
    path = path.absolute()
    roots = (root for root in (path, *path.parents[:3]) if (root / GRAPH_PY).is_relative_to(path))
    return next((_in_folder(root) for root in roots if (root / GRAPH_PY).is_file()), {})


def _in_folder(root: Path) -> Files:
    paths = (path for part in _PARTS for path in (root / part).rglob("*") if path.is_file())
    files = {path.relative_to(root).as_posix(): path for path in paths}
    return {name: _file(path.read_bytes()) for name, path in files.items() if _is_source(name)}


def _in_wheel(wheel: Path) -> Files:
    with zipfile.ZipFile(wheel) as archive:
        return {name: _file(archive.read(name)) for name in archive.namelist() if _is_source(name)}


def _is_source(name: str) -> bool:
    """Return whether a path is a source file of the package, and not a script that builds it."""
    is_build_script = name.endswith("/setup.py") or "/build_tools/" in name
    return name.startswith(_PARTS) and name.endswith(_SOURCE_FILES) and not is_build_script


def _file(content: bytes) -> _File:
    blob = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False)
    return _File(blob.hexdigest(), lambda: content)
