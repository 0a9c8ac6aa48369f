"""Loading the user's layer factory."""

import hashlib
import importlib
import sys
import traceback
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ....core.errors import Unsupported, UsageError, suggest

Factory = Any
"""A callable that builds a layer from a `LayerSpec`.

It may have the attributes `make_inputs`, `make_kwargs`, `after_capture` and `between_steps`.
"""


@cache
def load_factory(model: str) -> Factory:
    """Return the factory that `FILE.py:NAME` or `module:NAME` names."""
    home, _, name = model.rpartition(":")
    module = _load(home)
    factory = getattr(module, name, None)
    if not callable(factory):
        public = [k for k, v in vars(module).items() if callable(v) and not k.startswith("_")]
        hint = suggest(name, public) if public else f"Define {name}(spec) there."
        raise UsageError(f"{home} has no function or class named {name!r}. {hint}")
    return factory


def fingerprint(model: str) -> str:
    """Load the factory, and return the SHA-256 of the file that it comes from."""
    try:
        load_factory(model)
    except Unsupported:
        return ""
    file = _load(model.rpartition(":")[0]).__file__
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if file else ""


@cache
def _load(home: str) -> ModuleType:
    """Import the file or module. Raise `Unsupported` if it needs TE and TE does not load."""
    if home.endswith(".py") and not Path(home).is_file():
        raise UsageError(f"the model file {home} does not exist. Check the path.")
    try:
        return _run_file(Path(home)) if home.endswith(".py") else importlib.import_module(home)
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        if "transformer_engine.pytorch" not in sys.modules and (
            getattr(error, "name", None) == "transformer_engine"
            or any("transformer_engine" in Path(frame.filename).parts for frame in frames)
        ):
            raise Unsupported(f"{home} uses TE's modules, which need the CUDA engine") from None
        lines = [f", line {f.lineno}" for f in frames if f.filename == str(Path(home).absolute())]
        raise UsageError(
            f"cannot load the model {home}{''.join(lines[-1:])}: {type(error).__name__}: {error}. "
            "It must import cleanly from the working directory."
        ) from None


def _run_file(path: Path) -> ModuleType:
    path = path.absolute()
    name = "gradcheck_model_" + hashlib.sha256(bytes(path)).hexdigest()[:8]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))  # Like a script, it can import the files beside it.
    # Compile the source. A bytecode cache misses an edit in the same second that keeps the size.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
