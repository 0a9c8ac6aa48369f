"""The command, the variables and the import path with which a runtime's fork server starts."""

import os
import sys
from pathlib import Path

import psutil

from ..sources.runtimes import PACKAGE, PACKAGE_UNDER_TEST, Runtime
from ..sources.trees import snapshot

_HARNESS = Path(__file__).parents[1]
# glibc would otherwise map and unmap every large tensor, and a third of the time goes to faults.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


def server_command(runtime: Runtime) -> list[str]:
    """Return the command that starts a fork server, without its arguments.

    The working directory is left off the path, since it may be a checkout of TE. Another
    environment is lent only the harness and psutil, and its own packages come before PYTHONPATH.
    """
    first, last = [runtime.root] if runtime.root else [], [str(_HARNESS.parent)]
    if runtime.python:
        lent = snapshot({}, {_HARNESS.name: _HARNESS, "psutil": Path(psutil.__file__).parent})
        first, last = [str(lent)], os.environ.get("PYTHONPATH", "").split(os.pathsep)
    code = (
        f"import sys; sys.path[:] = filter(None, [*{first!r}, *sys.path, *{last!r}]); "
        f"from {__package__}.server import main; main()"
    )
    return [runtime.python or sys.executable, "-c", code]


def server_environment(runtime: Runtime) -> dict[str, str]:
    """Return the variables of a fork server."""
    return _MALLOC | worker_environment(runtime)


def worker_environment(runtime: Runtime) -> dict[str, str]:
    """Return the caller's variables, adapted to the runtime."""
    environment = dict(os.environ)
    if runtime.root:
        environment[PACKAGE_UNDER_TEST] = str(Path(runtime.root, PACKAGE))
    if runtime.python:
        environment.pop("PYTHONPATH", None)
        environment["PATH"] = os.pathsep.join(
            [str(Path(runtime.python).parent), *os.get_exec_path()]
        )
    return environment


def worker_import_path(runtime: Runtime, folder: Path) -> list[str]:
    """Return the folders that a worker searches before those of its fork server."""
    if runtime.python:
        return []
    return [*([runtime.root] if runtime.root else []), str(folder), *sys.path]
