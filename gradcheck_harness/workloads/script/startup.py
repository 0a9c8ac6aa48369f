"""What each Python process of the command does before its script's first line. Imports no torch."""

import importlib
import json
import os
import sys
from pathlib import Path
from types import ModuleType

from ...process.command.environment import on_shared_gpu
from ...process.command.files import protect_this_process
from ...process.command.secrets import announce_secrets
from ...record.live.imports import after_import
from ...record.live.ranks import launched_rank, number_in
from . import seeds

SETTINGS = "GRADCHECK_SCRIPT"
"""The variable that holds, as JSON, the run's `folder`, its `seed`, the number of `gpus`, and the
shared `caches`, which are null if files are not protected."""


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
        from ...record.live.channel import NoProgram, tell

        tell(folder, NoProgram())
    shares_gpu = _share_gpus(settings["gpus"])
    seeds.seed_this_process(settings["seed"])

    def install(_: ModuleType) -> None:
        importlib.import_module(f"{__package__}.recording.agent").install(folder, shares_gpu)

    after_import("torch", install)


def _share_gpus(gpus: int) -> bool:
    if not 0 < gpus < number_in("LOCAL_WORLD_SIZE"):
        return False
    os.environ.update(on_shared_gpu(launched_rank(), number_in("LOCAL_RANK") % gpus))
    return True
