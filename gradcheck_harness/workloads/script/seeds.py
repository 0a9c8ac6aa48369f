"""A seed for each process, so that runs repeat and ranks still differ. Imports no torch."""

import os
import random
import sys
import zlib
from collections.abc import Callable
from typing import Any

from ...record.live.imports import after_import, patch_on_import
from ...record.live.ranks import launched_rank

_seed = _seeded_process = 0


def process_seed() -> int:
    """Return this process's seed."""
    return _seed


def seed_this_process(seed: int) -> None:
    """Seed `random` and numpy, and prepare seeds for the processes that this one starts."""
    _set_seed(seed + launched_rank())
    after_import("numpy.random", lambda module: module.seed(_seed))
    patch_on_import("spawned seeds", _seeding_spawned)
    patch_on_import("forked seeds", _seeding_forked)


def _set_seed(seed: int) -> None:
    global _seed, _seeded_process
    _seed, _seeded_process = seed % 2**32, os.getpid()
    random.seed(_seed)


def _seeding_forked(bootstrap: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the start of a `multiprocessing` child, so that a fork seeds `random` from its name.

    A fork inherits the states of torch and numpy, but Python reseeds `random` from the system.
    """

    def seed_and_run(child: Any, *args: Any, **kwargs: Any) -> Any:
        if os.getpid() != _seeded_process:
            random.seed(repr((_seed, child.name)))
        return bootstrap(child, *args, **kwargs)

    return seed_and_run


def _seeding_spawned(prepare: Callable[..., None]) -> Callable[..., None]:
    """Wrap `multiprocessing.spawn.prepare`, so that each child gets a seed from its name.

    No environment variable tells the children of `mp.spawn` apart. `prepare` runs in the child
    before the script's main module is imported, so the script can still set its own seed.
    """

    def seed_and_prepare(data: dict[str, Any]) -> None:
        _set_seed(zlib.crc32(repr((_seed, data.get("name"))).encode()))
        for module, function in ("numpy.random", "seed"), ("torch", "manual_seed"):
            if module in sys.modules:  # A fork server has imported it already.
                getattr(sys.modules[module], function)(_seed)
        prepare(data)

    return seed_and_prepare
