"""Starts the recorder in each Python process of a checked command.

Python runs this file at start-up, because its folder comes first in PYTHONPATH.
"""

import importlib.util
import os
import sys


def _start_recorder(package: str) -> None:
    # Load the package by its path. With its folder on sys.path, the packages beside it could
    # shadow the script's own.
    spec = importlib.util.spec_from_file_location("gradcheck_harness", f"{package}/__init__.py")
    if spec and spec.loader and sys.version_info >= (3, 10):
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
        importlib.import_module("gradcheck_harness.workloads.script.startup").start()


def _run_the_users_own() -> None:
    """Run the `sitecustomize` module that this one has shadowed, if there is one."""
    ours = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    _here = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow every start
    sys.path[:] = [folder for folder in sys.path if folder != _here]
    _start_recorder(_here.rsplit("/", 3)[0])
    _run_the_users_own()
