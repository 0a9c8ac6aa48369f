"""Finds the files that a script names, relative to its working folder."""

import os
from pathlib import Path

from .....core.errors import UsageError
from ..files import read_text
from ..unknown import unknowns, without_unset
from .context import ShellContext

_LARGEST_PRINTED = 100_000  # In bytes.
MOVED = "-cd"
"""The key of the variable that is set once the script has changed its working folder."""


def absolute(shell: ShellContext, name: str) -> str:
    """Return a path from the root, which keeps the marks of its unknown parts."""
    name = without_unset(name)
    path = name if name.startswith("/") or unknowns(name[:12].partition("/")[0]) else None
    path = path or f"{shell.text_of('PWD')}/{name}"
    return path if unknowns(path) else os.path.normpath(path)


def local_path(shell: ShellContext, name: str) -> Path | None:
    """Return the path of a file or a folder that exists on this machine, or else None.

    A script that is given from another folder is meant to be started from its own, or from one
    above that. So those are searched too, unless the script has chosen its working folder.
    """
    if unknowns(path := absolute(shell, name)) or "\0" in path:
        return None
    candidates = [Path(path)]
    if not shell.text_of(MOVED):
        candidates += [folder / without_unset(name) for folder in shell.path.absolute().parents]
    return next(filter(os.path.exists, candidates), None)


def contents(shell: ShellContext, name: str) -> str | None:
    """Return the text of a small file that is here or that the script wrote, or else None."""
    if (key := output_key(shell, name)) in shell.state.variables:
        return shell.text_of(key)
    path = local_path(shell, name)
    if not (path and path.is_file() and path.stat().st_size <= _LARGEST_PRINTED):
        return None
    if path.parts[1:2] in (("proc",), ("sys",), ("etc",)):
        return None  # These files describe this machine, and not the cluster.
    try:
        return read_text(path)
    except UsageError:
        return None


def output_key(shell: ShellContext, name: str) -> str:
    """Return the key of the variable that holds what the script has written to a file."""
    return f">{absolute(shell, name)}"
