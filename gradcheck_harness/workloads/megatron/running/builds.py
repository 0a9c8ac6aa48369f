"""Making Megatron's C++ builds on first use safe when runs overlap or are killed."""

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
    """Put locks around the builds, and start a slow build early if the job will need it."""
    after_import("megatron.core.datasets.utils", _guard_dataset_helper)
    patch_on_import("extension lock", always(_FolderLock))
    if recomputed(flags) & _DISCARD_THEIR_OUTPUT:
        after_import("megatron.core.activation_policy.recompute.checkpointing", _build_early)


class _FolderLock:
    """A lock on a file's folder, which is released when its process ends.

    torch's own lock is a file. If a killed rank left that file behind, the user's next training
    would wait for ever.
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
    if makefile.exists():  # The wheel has no Makefile, since its helper is already built.
        (lock := _FolderLock(makefile)).try_acquire()
        compile_helpers()
        lock.release()


def _build_early(checkpointing: ModuleType) -> None:
    """Start building the recomputation extension in the background, while the rank starts up.

    The build takes 25 s on a new machine.
    """
    Thread(target=getattr(checkpointing, "_get_share_storage", None), daemon=True).start()
