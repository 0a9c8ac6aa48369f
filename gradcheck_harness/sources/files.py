"""Finding the graph.py that a `graph_source` names. Imports neither torch nor TE."""

import ast
import hashlib
import importlib.util
import linecache
import subprocess
import zipfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import CodeType

from ..core.errors import UsageError, suggest
from ..core.values import RELEASE
from .releases import NEWEST_TESTED, fetch_wheel

GRAPH_PY = "transformer_engine/pytorch/graph.py"
SWAPPED_FILE = "graph_under_test.py"
"""The name under which a reproducer finds a graph.py that is not installed."""


@dataclass(frozen=True)
class GraphSource:
    name: str
    """The value of the axis."""
    origin: str
    content: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def is_release(self) -> bool:
        return bool(RELEASE.fullmatch(self.name))

    @property
    def is_swapped(self) -> bool:
        return self.name not in ("installed", "torch")

    def names(self) -> frozenset[str]:
        """Return the names that the code binds, uses or looks up. Comments have none."""
        return _names(self.content)

    def code(self) -> CodeType:
        return _compile(self.content, self.origin)


@lru_cache(maxsize=64)
def _compile(content: bytes, origin: str) -> CodeType:
    # Lets tracebacks quote a file that lies inside a wheel or a commit.
    lines = content.decode(errors="replace").splitlines(keepends=True)
    linecache.cache[origin] = len(content), None, lines, origin
    return compile(content, origin, "exec", dont_inherit=True)


@lru_cache(maxsize=64)
def _names(content: bytes) -> frozenset[str]:
    fields = ("id", "attr", "name", "asname", "value")
    found = (
        getattr(node, field, None) for node in ast.walk(ast.parse(content)) for field in fields
    )
    return frozenset(text for text in found if isinstance(text, str) and text.isidentifier())


def resolve(name: str, folder: Path = Path()) -> GraphSource:
    """Read the file once, so that an edit during a run cannot mix two versions."""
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


def git(checkout: Path, *arguments: str) -> bytes:
    try:
        done = subprocess.run(["git", "-C", checkout, *arguments], capture_output=True, check=False)
    except OSError:
        raise UsageError("reading a checkout's history needs git. Install it.") from None
    if done.returncode:
        detail = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise UsageError(f"git {arguments[0]} failed in {checkout}: {detail}")
    return done.stdout


def installed_file(name: str = "installed") -> Path | None:
    """Return torch's file, or TE's if TE is installed."""
    package, file = ("torch", "cuda/graphs.py") if name == "torch" else GRAPH_PY.split("/", 1)
    spec = importlib.util.find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, file)).is_file():
            return path
    if name == "torch":
        raise UsageError("torch is not installed. Run `pip install torch`.")
    return None


def _from_path(name: str, folder: Path) -> GraphSource:
    path = folder / name
    checkout, _, revision = name.rpartition("@")
    if not path.exists() and checkout and (folder / checkout).is_dir():
        content = git(folder / checkout, "show", "--end-of-options", f"{revision}:./{GRAPH_PY}")
        return GraphSource(name, f"{name}/{GRAPH_PY}", content)
    if path.is_dir():
        inside = [path / tail for tail in (GRAPH_PY, "pytorch/graph.py", "graph.py")]
        path = next((file for file in inside if file.is_file()), inside[0])
    if not path.is_file():
        raise UsageError(
            f"graph_source: there is no file {path}. {suggest(name, ['installed', 'torch'])} "
            "Or give a release such as 1.13.0, or the path of a graph.py, a wheel or a TE checkout."
        )
    if path.suffix in (".whl", ".zip"):
        return GraphSource(name, f"{path}/{GRAPH_PY}", _from_wheel(path))
    return GraphSource(name, str(path.absolute()), path.read_bytes())


def _from_wheel(wheel: Path) -> bytes:
    try:
        with zipfile.ZipFile(wheel) as archive:
            return archive.read(GRAPH_PY)
    except KeyError:
        raise UsageError(
            f"{wheel} holds no {GRAPH_PY}. Use a `transformer-engine` wheel from 1.9.0.post1 on."
        ) from None
    except zipfile.BadZipFile:
        raise UsageError(
            f"{wheel} is damaged or not a wheel. Delete it and fetch it again."
        ) from None


def _check_defines_function(source: GraphSource) -> None:
    try:
        names = source.names()
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{source.origin} is not valid Python: {error}. Fix that first.") from None
    if "make_graphed_callables" not in names:
        raise UsageError(f"{source.origin} has no make_graphed_callables. Give TE's graph.py.")
