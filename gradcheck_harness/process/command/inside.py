"""Setting up a checked program's process: its variables, its files and its secrets.

This runs before the program's first line, so it imports no torch.
"""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from ...core.patches import patch
from ...core.redaction import remember, secrets_in
from ...record.live.imports import after_import
from ..protection import SUPERVISED_PATH, has_overlay, is_within

UNLESS_SET = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "TORCHINDUCTOR_DETERMINISTIC": "1",
    "WANDB_MODE": "disabled",
}
"""Defaults that make runs repeatable, and keep them from logging to a server."""
_ONE_GPU_FOR_RANKS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_GRAPH_REGISTER": "0",
}


def announce_secrets(folder: Path) -> None:
    """Tell the worker of this process's secrets, and of those that it puts into variables later."""
    known: set[str] = set()

    def announce(secrets: set[str]) -> None:
        if new := secrets - known:
            from ...record.live.channel import Secrets, tell

            known.update(new)
            remember(new)
            tell(folder, Secrets(new), may_queue=True)

    def putenv(real_putenv: Callable[..., None], name: str | bytes, value: str | bytes) -> None:
        real_putenv(name, value)
        announce(secrets_in((), {os.fsdecode(name): os.fsdecode(value)}))

    announce(secrets_in(sys.orig_argv, os.environ))
    patch("new secrets", lambda real: partial(putenv, real))  # `os.environ` calls `putenv`.


def on_shared_gpu(rank: int, gpu: int) -> dict[str, str]:
    """Return the variables for a rank that shares its GPU.

    NCCL allows that only if the ranks appear to be on different hosts.
    """
    return _ONE_GPU_FOR_RANKS | {"LOCAL_RANK": str(gpu), "NCCL_HOSTID": f"gradcheck-rank-{rank}"}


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
