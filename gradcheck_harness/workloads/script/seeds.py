"""A seed for each process, so that runs repeat and ranks still differ. Imports no torch."""

import os
import random
import sys
import zlib
from types import ModuleType
from typing import Any

from ...record.live.imports import after_import
from ...record.live.ranks import launched_rank

_seed = _seeded_process = 0


def process_seed() -> int:
    return _seed


def seed_this_process(seed: int) -> None:
    """Seed `random` and numpy, and prepare seeds for the processes that this one starts."""
    _set_seed(seed + launched_rank())
    after_import("numpy.random", lambda module: module.seed(_seed))
    after_import("multiprocessing.spawn", _seed_spawned_processes)
    after_import("multiprocessing.process", _seed_forked_processes)


def _set_seed(seed: int) -> None:
    global _seed, _seeded_process
    _seed, _seeded_process = seed % 2**32, os.getpid()
    random.seed(_seed)


def _seed_forked_processes(process: ModuleType) -> None:
    """A fork inherits the states of torch and numpy, but Python seeds `random` from the system."""
    bootstrap = process.BaseProcess._bootstrap

    def seed_and_run(child: Any, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != _seeded_process:
            random.seed(repr((_seed, child.name)))
        return bootstrap(child, *args, **kwargs)

    process.BaseProcess._bootstrap = seed_and_run


def _seed_spawned_processes(spawn: ModuleType) -> None:
    """No variable tells the children of `mp.spawn` apart, but their names do.

    `prepare` runs in the child, before the script's main module is imported and can seed itself.
    """
    prepare = spawn.prepare

    def seed_and_prepare(data: dict[str, Any]) -> None:
        _set_seed(zlib.crc32(repr((_seed, data.get("name"))).encode()))
        for module, function in ("numpy.random", "seed"), ("torch", "manual_seed"):
            if module in sys.modules:  # A fork server has imported it already.
                getattr(sys.modules[module], function)(_seed)
        prepare(data)

    vars(spawn)["prepare"] = seed_and_prepare
