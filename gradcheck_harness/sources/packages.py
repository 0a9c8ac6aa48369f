"""The Transformer Engine (TE) package around a graph.py: its files, and how to run all of it.

Throughout, `name` is a value of the `graph_source` axis, and `folder` is the folder that its path
is relative to.
"""

import hashlib
import mmap
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..core.values import RELEASE
from .files import GRAPH_PY, WHEEL_SUFFIXES, GraphSource, installed_file
from .releases import NEWEST_TESTED, fetch_wheel
from .runtimes import PACKAGE, Runtime, environment_at
from .trees import Files, commit_named, read_tree, sha256_of, snapshot

_LEFT_OUT = (
    f"{PACKAGE}/jax/*",
    f"{PACKAGE}/*/setup.py",
    f"{PACKAGE}/*/build_tools/*",
    "*.so",
    "*.so.*",
)
"""The JAX part, the scripts that only package TE for PyPI, and libraries, which are only hashed."""
_BUILD_SCRIPTS = ("setup.py", "build_tools")
_SUBMODULES = "3rdparty"
"""The folder of TE's submodules. Only a commit's are read, each as the hash that it pins."""
_LIBRARIES = tuple(
    f"{place}{library}*.so"
    for place in ("", f"{PACKAGE}/", f"{PACKAGE}/wheel_lib/")
    for library in ("libtransformer_engine", "transformer_engine_torch")
)
"""Where TE looks for its compiled code: after an editable, a normal and a PyPI installation."""
_UNKNOWN_SOURCES = "any C++ and CUDA sources that differ"


def as_whole_package(source: GraphSource, folder: Path) -> GraphSource:
    """Return the user's source set up to run whole, or unchanged if it is a lone file or a wheel.

    A tree's Python is copied, with links to the compiled code of the installed TE.
    """
    name, path = source.name, folder / source.name
    if runtime := environment_at(path):
        sha256 = sha256_of(package_files(name, folder))
    else:
        everything = {} if path.is_file() else source_files(name, folder)
        files = {file: text for file, text in everything.items() if file.startswith(f"{PACKAGE}/")}
        if f"{PACKAGE}/__init__.py" not in files or not (installed := installed_file()):
            return source
        links = _built_files(installed.parents[2])
        runtime, sha256 = Runtime(str(snapshot(files, links))), sha256_of(files)
    origin = str(Path(runtime.root, GRAPH_PY))
    return replace(source, origin=origin, runtime=replace(runtime, name=name), package_hash=sha256)


def _built_files(root: Path) -> dict[str, Path]:
    """Return the files of an installed TE that are not Python, such as libraries and headers."""
    found = [*root.glob("*transformer_engine*.so"), *(root / PACKAGE).rglob("*")]
    built = (file for file in found if file.is_file() and file.suffix not in (".py", ".pyc"))
    return {file.relative_to(root).as_posix(): file.absolute() for file in built}


def is_python(path: str) -> bool:
    """Return whether a path is a module of the package. All other files go into a build."""
    return path.startswith(f"{PACKAGE}/") and path.endswith(".py")


def package_files(name: str, folder: Path) -> Files:
    """Return a package's source files, and the hash of each of its compiled libraries."""
    return source_files(name, folder) | libraries(name, folder)


def source_files(name: str, folder: Path) -> Files:
    """Return the files of the package around a graph.py and of its build, if there is a package."""
    parts = [PACKAGE, *_BUILD_SCRIPTS]
    if root := _root_of(name, folder):
        tree = str(root)
    elif name == "installed" or RELEASE.fullmatch(name):
        tree = str(fetch_wheel(NEWEST_TESTED if name == "installed" else name).absolute())
    elif name.endswith(WHEEL_SUFFIXES) or commit_named(name, folder):
        tree, parts = name, [*parts, _SUBMODULES]
    else:
        return {}
    return read_tree(tree, folder, parts, _LEFT_OUT)


def libraries(name: str, folder: Path) -> Files:
    """Return the hash of each compiled library of the package, by the library's name."""
    root, hashes = _root_of(name, folder), {}
    for file in (file for pattern in _LIBRARIES for file in (root.glob(pattern) if root else ())):
        with file.open("rb") as library:
            size = file.stat().st_size
            content = mmap.mmap(library.fileno(), size, access=mmap.ACCESS_READ) if size else b""
            hashes[f"{file.name.partition('.')[0]}.so"] = hashlib.sha256(content).digest()
    return hashes


def compiled_sources(files: Files) -> Files:
    """Return all that a checkout's build compiles. A built package, with only headers, has none."""
    if not any(path.endswith((".cpp", ".cu")) for path in files):
        return {}
    return {path: text for path, text in files.items() if _kind(path) in ("source", "submodule")}


def changed_paths(before: Files, after: Files) -> list[str]:
    """Return the paths that differ between two packages, those nearest to graph.py first.

    A checkout has no libraries, a built package has no C++ or CUDA sources, and only a commit has
    submodules. So each kind is compared only if both sides have it, and a single entry stands for
    the sources that one side lacks.
    """
    ours, theirs = (
        set(map(_kind, files)) - (set() if compiled_sources(files) else {"source"})
        for files in (before, after)
    )
    paths = (path for path in before.keys() | after.keys() if _kind(path) in ours & theirs)
    changed = _nearest_first(path for path in paths if before.get(path) != after.get(path))
    is_unknown = "source" in ours ^ theirs and "library" not in ours & theirs
    return [*changed, _UNKNOWN_SOURCES] if is_unknown and ours and theirs else changed


def _kind(path: str) -> str:
    if path.startswith(f"{_SUBMODULES}/"):
        return "submodule"
    return "library" if path.endswith(".so") else "python" if is_python(path) else "source"


def unused_changes(source: GraphSource, folder: Path) -> list[str]:
    """Return the files of the user's own TE that do not run, and differ from the installed TE's."""
    if not source.is_users or source.runtime.python:
        return []
    if not (theirs := source_files(source.name, folder)):
        return []
    ours = source_files("installed", folder)
    if built := libraries(source.name, folder):
        theirs, ours = theirs | built, ours | libraries("installed", folder)
    return [
        path
        for path in changed_paths(ours, theirs)
        if (path in theirs or (path == _UNKNOWN_SOURCES and compiled_sources(theirs)))
        and not (is_python(path) if source.is_whole else path == GRAPH_PY)
    ]


def _nearest_first(paths: Iterable[str]) -> list[str]:
    near = f"{PACKAGE}/pytorch/"
    return sorted(paths, key=lambda path: (not path.startswith(near), path.count("/"), path))


def _root_of(name: str, folder: Path) -> Path | None:
    """Return the folder that holds the package, unless that is in a wheel or a commit."""
    if name == "installed":
        return installed.parents[2] if (installed := installed_file()) else None
    if name == "torch" or RELEASE.fullmatch(name):
        return None
    path = (folder / name).absolute()
    if runtime := environment_at(path):
        return Path(runtime.root)
    # The path names the checkout's root, graph.py itself, or a folder between the two.
    roots = (root for root in (path, *path.parents[:3]) if (root / GRAPH_PY).is_relative_to(path))
    return next((root for root in roots if (root / GRAPH_PY).is_file()), None)
