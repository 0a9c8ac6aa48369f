"""What each Python process of the command does before its script's first line. Imports no torch."""

import importlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from ...core.redaction import remember, secrets_in
from ...process.command.files import protect_this_process
from ...record.live.imports import after_import
from . import seeds

SETTINGS = "GRADCHECK_SCRIPT"
"""The variable that holds, as JSON, the run's `folder`, its `seed`, the number of `gpus`, and the
shared `caches`, which are null if files are not protected."""
_ONE_GPU_FOR_RANKS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_GRAPH_REGISTER": "0",
}


def start() -> None:
    """Protect the user's files, seed this process, and load the recorder along with torch."""
    if SETTINGS not in os.environ:
        return
    settings = json.loads(os.environ[SETTINGS])
    folder = Path(settings["folder"])
    if settings["caches"] is not None:
        protect_this_process(folder, settings["caches"])
    announce_secrets(folder)
    if sys.argv[:1] in ([""], ["-"]) and os.path.samestat(os.fstat(0), Path(os.devnull).stat()):
        from ...record.live.channel import NoProgram

        _tell(folder, NoProgram())
    shares_gpu = _share_gpus(settings["gpus"])
    seeds.seed_this_process(settings["seed"])

    def install(_: ModuleType) -> None:
        importlib.import_module(f"{__package__}.recording.agent").install(folder, shares_gpu)

    after_import("torch", install)


def announce_secrets(folder: Path) -> None:
    """Tell the worker of this process's secrets, and of those that it puts into variables later."""
    known: set[str] = set()

    def announce(secrets: set[str]) -> None:
        if new := secrets - known:
            from ...record.live.channel import Secrets

            known.update(new)
            remember(new)
            _tell(folder, Secrets(new))

    def putenv(name: str | bytes, value: str | bytes) -> None:
        real_putenv(name, value)
        announce(secrets_in((), {os.fsdecode(name): os.fsdecode(value)}))

    announce(secrets_in(sys.orig_argv, os.environ))
    real_putenv, vars(os)["putenv"] = os.putenv, putenv  # `os.environ` calls it.


def _tell(folder: Path, message: object) -> None:
    from ...record.live.channel import ask

    with suppress(OSError, EOFError):  # The run is over.
        ask(folder, message)


def on_shared_gpu(rank: int, gpu: int) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU, unless each seems to be on a host of its own."""
    return _ONE_GPU_FOR_RANKS | {"LOCAL_RANK": str(gpu), "NCCL_HOSTID": f"gradcheck-rank-{rank}"}


def _share_gpus(gpus: int) -> bool:
    if not 0 < gpus < seeds.number_in("LOCAL_WORLD_SIZE"):
        return False
    os.environ.update(on_shared_gpu(seeds.launched_rank(), seeds.number_in("LOCAL_RANK") % gpus))
    return True
