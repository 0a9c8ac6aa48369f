"""The Python that runs a case, and the copy of Transformer Engine (TE) that this Python imports."""

import os
import re
import subprocess
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from ..core.errors import UsageError

PACKAGE = "transformer_engine"
PACKAGE_UNDER_TEST = "GRADCHECK_PACKAGE_UNDER_TEST"
"""The variable that tells a worker the folder of the TE package whose lines answers should name."""
_OLDEST_PYTHON = (3, 10)
_FIND_PACKAGE = f"""
import importlib.util, sys
if sys.version_info < {_OLDEST_PYTHON}:
    sys.exit("its Python is older than %d.%d" % {_OLDEST_PYTHON})
spec = importlib.util.find_spec("{PACKAGE}")
if not (spec and spec.origin):
    sys.exit("Transformer Engine is not installed in it")
print(spec.origin)
"""


@dataclass(frozen=True)
class Runtime:
    """The default is this Python with its installed TE."""

    root: str = ""
    """The folder that holds the TE package to import."""
    python: str = ""
    """The interpreter of another environment, in which that package is installed."""
    name: str = field(default="", compare=False)
    """What the user has called it."""

    @property
    def is_default(self) -> bool:
        """Whether this is the Python of the harness, with its installed TE."""
        return not self.root


def environment_at(path: Path) -> Runtime | None:
    """Return the environment that a folder or an interpreter stands for, or None for other paths.

    Raise `UsageError` if the environment has no TE. PYTHONPATH does not count, because it would
    give the same TE to every environment.
    """
    is_python = re.fullmatch(r"python[\d.]*t?", path.name) and path.is_file()
    python = (path if is_python else path / "bin/python").absolute()
    return _environment_of(python) if os.path.lexists(python) else None


@cache
def _environment_of(python: Path) -> Runtime:
    try:
        command = [str(python), "-E", "-c", _FIND_PACKAGE]
        done = subprocess.run(command, cwd="/", capture_output=True, text=True, check=False)
    except OSError as error:
        raise UsageError(f"cannot start {python}: {error.strerror}. Create it anew.") from None
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2]
        raise UsageError(
            f"cannot use the environment of {python}: {why}. Give an environment in which "
            f"`import {PACKAGE}.pytorch` works without PYTHONPATH."
        )
    return Runtime(str(Path(done.stdout.splitlines()[-1]).parents[1]), str(python))
