"""Finds and reads the graph.py that a value of the `graph_source` axis names."""

import ast
import hashlib
import importlib.util
import linecache
import symtable
import zipfile
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import decode_source
from pathlib import Path
from types import CodeType

from ..core.errors import UsageError, suggest
from ..core.values import RELEASE
from .releases import NEWEST_TESTED, fetch_wheel
from .runtimes import Runtime, environment_at
from .trees import commit_named, committed_file

GRAPH_PY = "transformer_engine/pytorch/graph.py"
SWAPPED_FILE = "graph_under_test.py"
"""The file name of the copy of graph.py beside a reproducer, if it is not the installed one."""
WHEEL_SUFFIXES = (".whl", ".zip")
_WHAT_TO_GIVE = (
    "Give a release such as 1.13.0, or the path of a graph.py, a wheel, a TE checkout or an "
    "environment. Except in `diff`, a checkout of Megatron-LM is given as --entry."
)


@dataclass(frozen=True)
class GraphSource:
    """The content of a graph.py, and where it was read from."""

    name: str
    """The value of the `graph_source` axis, such as `installed`, `1.13.0` or a path."""
    origin: str
    """The file name that tracebacks and messages show. It may lie inside a wheel or a commit."""
    content: bytes
    runtime: Runtime = field(default_factory=Runtime)
    """Where its cases run. Any runtime but the default imports the whole package of this file."""
    package_hash: str = ""
    """The SHA-256 hash of that whole package."""
    broken_imports: frozenset[str] = frozenset()
    """For the CPU engine, the full names that the file imports from TE and its package lacks."""

    @property
    def sha256(self) -> str:
        """The SHA-256 hash of the code that runs, in hexadecimal."""
        return self.package_hash or hashlib.sha256(self.content).hexdigest()

    @property
    def is_release(self) -> bool:
        """Whether the source was named by a release number, such as `1.13.0`."""
        return bool(RELEASE.fullmatch(self.name))

    @property
    def is_users(self) -> bool:
        """Whether the source is the user's own code, and not a release or an installed file."""
        return self.name not in ("installed", "torch") and not self.is_release

    @property
    def is_whole(self) -> bool:
        """Whether the user's whole package runs, and not only its graph.py."""
        return not self.runtime.is_default

    @property
    def is_swapped(self) -> bool:
        """Whether the file runs in place of the one that is installed with TE or torch."""
        return self.name not in ("installed", "torch") and not self.is_whole

    @lru_cache(maxsize=64)  # noqa: B019 - bounded, and equal sources share an entry
    def names(self) -> frozenset[str]:
        """Return the identifiers that the code defines or uses, ignoring comments.

        A string that is an identifier counts too, as in `getattr(layer, "backward_dw")`.
        """
        nodes, keys = ast.walk(ast.parse(self.content)), ("id", "attr", "name", "asname", "value")
        found = (getattr(node, key, None) for node in nodes for key in keys)
        return frozenset(text for text in found if isinstance(text, str) and text.isidentifier())

    @lru_cache(maxsize=64)  # noqa: B019
    def code(self) -> CodeType:
        """Return the file compiled as a module, ready for `exec`."""
        # With this entry, tracebacks can quote a file that lies inside a wheel or a commit.
        lines = self.content.decode(errors="replace").splitlines(keepends=True)
        linecache.cache[self.origin] = len(self.content), None, lines, self.origin
        return compile(self.content, self.origin, "exec", dont_inherit=True)


def resolve(name: str, folder: Path = Path()) -> GraphSource:
    """Read the graph.py that `name` stands for, or raise `UsageError`.

    `name` is `installed`, `torch`, a release number, `CHECKOUT@REVISION`, or the path of a file, a
    wheel, a checkout or an environment. Paths are relative to `folder`. Without TE, `installed` is
    the newest tested release. The result holds the content, so an edit during a run cannot mix two
    versions.
    """
    try:
        if name in ("installed", "torch") and (path := installed_file(name)):
            return GraphSource(name, str(path), path.read_bytes())
        if name == "installed" or RELEASE.fullmatch(name):
            release = NEWEST_TESTED if name == "installed" else name
            return GraphSource(name, f"{release}/{GRAPH_PY}", _from_wheel(fetch_wheel(release)))
        source = _from_path(name, folder)
    except OSError as error:
        raise UsageError(f"cannot read the graph_source {name}: {error}") from None
    _check_defines_function(source)
    return source


def installed_file(name: str = "installed") -> Path | None:
    """Return the path of the installed TE's graph.py, or None if TE is not installed.

    If `name` is `torch`, return the path of torch's `cuda/graphs.py` instead.
    """
    package, file = ("torch", "cuda/graphs.py") if name == "torch" else GRAPH_PY.split("/", 1)
    spec = importlib.util.find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, file)).is_file():
            return path
    if name == "torch":
        raise UsageError("torch is not installed. Run `pip install torch`.")
    return None


def _from_path(name: str, folder: Path) -> GraphSource:
    """Read graph.py from a file, a wheel, a folder, an environment or `CHECKOUT@REVISION`."""
    path = folder / name
    if commit := commit_named(name, folder):
        if (content := committed_file(*commit, GRAPH_PY)) is None:
            raise UsageError(f"{name} has no {GRAPH_PY}, or is not the root of TE. {_WHAT_TO_GIVE}")
        return GraphSource(name, f"{name}/{GRAPH_PY}", content)
    if environment := environment_at(path):
        path = Path(environment.root)
    if path.is_dir():
        inside = [path / tail for tail in (GRAPH_PY, "pytorch/graph.py", "graph.py")]
        path = next((file for file in inside if file.is_file()), inside[0])
    if not path.is_file():
        hint = suggest(name, ["installed", "torch"])
        raise UsageError(f"graph_source: there is no file {path}. {hint} {_WHAT_TO_GIVE}")
    if path.suffix in WHEEL_SUFFIXES:
        return GraphSource(name, f"{path}/{GRAPH_PY}", _from_wheel(path))
    return GraphSource(name, str(path.absolute()), path.read_bytes())


def _from_wheel(wheel: Path) -> bytes:
    try:
        with zipfile.ZipFile(wheel) as archive:
            return archive.read(GRAPH_PY)
    except KeyError:
        raise UsageError(
            f"{wheel} holds no {GRAPH_PY}. "
            "Use a `transformer-engine` wheel of release 1.9.0.post1 or later."
        ) from None
    except zipfile.BadZipFile:
        raise UsageError(
            f"{wheel} is damaged or not a wheel. Delete it and fetch it again."
        ) from None


def _check_defines_function(source: GraphSource) -> None:
    try:
        table = symtable.symtable(decode_source(source.content), source.origin, "exec")
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{source.origin} is not valid Python: {error}. Fix the file.") from None
    defined = (s.get_name() for s in table.get_symbols() if s.is_assigned() or s.is_imported())
    if "make_graphed_callables" not in defined:
        raise UsageError(
            f"{source.origin} has no make_graphed_callables. Give Transformer Engine's graph.py."
        )
