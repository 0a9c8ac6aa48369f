"""Keeping a checked Python process from changing the user's files. Imports no torch."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...record.live.imports import after_import
from ..protection import SUPERVISED_PATH, has_overlay, is_within


def protect_this_process(folder: Path, caches: Mapping[str, str]) -> None:
    """Redirect the writes of Python's file functions, unless an overlay already catches them."""
    if not folder.is_dir():
        print(
            f"gradcheck: this process cannot see {folder}, as on another machine or in another "
            "container, so it can be neither recorded nor kept from changing files. Run all ranks "
            "on one machine, or pass --in-place.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)
    after_import("torch._inductor.compile_fx", lambda _: _share_kernels(caches))
    if has_overlay(folder):
        return
    from ..protection.native_calls import NATIVE_CALLS, patch_package
    from ..protection.python_calls import patch_python
    from ..protection.redirects import Redirects

    patch_python(Redirects(str(folder), list(caches.values())), _is_supervised())
    for package in NATIVE_CALLS:
        after_import(package, partial(lambda name, _: patch_package(name), package))


def _is_supervised() -> bool:
    """Return whether a supervisor handles this process's system calls, by probing a path."""
    while True:
        try:
            Path(SUPERVISED_PATH).rmdir()
        except InterruptedError:
            continue
        except OSError:
            return False
        return True


def _share_kernels(caches: Mapping[str, str]) -> None:
    """Use the shared kernel caches instead of the script's own, which each run would discard."""
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        with suppress(KeyError):
            chosen = os.path.realpath(os.environ[variable])
            if not any(is_within(chosen, cache) for cache in caches.values()):
                os.environ[variable] = caches[variable]
