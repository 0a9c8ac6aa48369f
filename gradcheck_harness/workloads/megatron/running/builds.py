"""The C++ that Megatron compiles on first use, when runs overlap and can be killed."""

import fcntl
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from threading import Thread
from types import ModuleType

from ....core.patches import always, patch
from ....record.live.imports import after_import, patch_on_import
from ..jobs.graphs import recomputed
from ..jobs.job import Flags

_DISCARD_THEIR_OUTPUT = {"layernorm", "mla_up_proj", "moe_act"}


def adapt_builds(flags: Flags) -> None:
    after_import("megatron.core.datasets.utils", _guard_dataset_helper)
    patch_on_import("extension lock", always(_FolderLock))
    if recomputed(flags) & _DISCARD_THEIR_OUTPUT:
        after_import("megatron.core.activation_policy.recompute.checkpointing", _build_early)


class _FolderLock:
    """A lock that ends with its process.

    torch's own is a file. If a killed rank left that, the user's next training would wait for ever.
    """

    def __init__(self, file: str | Path) -> None:
        self._folder = Path(file).parent

    def try_acquire(self) -> bool:
        self._held = os.open(self._folder, os.O_RDONLY)
        fcntl.flock(self._held, fcntl.LOCK_EX)
        return True

    def release(self) -> None:
        os.close(self._held)


def _guard_dataset_helper(utils: ModuleType) -> None:
    makefile = Path(str(utils.__file__)).with_name("Makefile")
    patch("dataset helper", lambda compile_helpers: partial(_make, makefile, compile_helpers))


def _make(makefile: Path, compile_helpers: Callable[[], None]) -> None:
    if makefile.exists():  # the wheel has none, and the helper is built
        (lock := _FolderLock(makefile)).try_acquire()
        compile_helpers()
        lock.release()


def _build_early(checkpointing: ModuleType) -> None:
    """It takes 25 s on a new machine, which can pass while the rank starts."""
    Thread(target=getattr(checkpointing, "_get_share_storage", None), daemon=True).start()
