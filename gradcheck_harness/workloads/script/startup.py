"""What each Python process of the command does before its script's first line. Imports no torch."""

import importlib
import json
import os
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from ...core.patches import refuse_with, require
from ...process.command.inside import announce_secrets, on_shared_gpu, protect_this_process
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
    refuse_with(partial(_refuse, folder))
    if settings["caches"] is not None:
        protect_this_process(folder, settings["caches"])
    announce_secrets(folder)
    if sys.argv[:1] in ([""], ["-"]) and os.path.samestat(os.fstat(0), Path(os.devnull).stat()):
        from ...record.live.channel import NoProgram, tell

        tell(folder, NoProgram())
    shares_gpu = _share_gpus(settings["gpus"])
    seeds.seed_this_process(settings["seed"])

    def install(_: ModuleType) -> None:
        require("recorder")
        require("script recorder")
        from ...record.live.channel import TorchLoaded, tell

        agent = importlib.import_module(f"{__package__}.recording.agent")
        tell(folder, TorchLoaded())
        agent.install(folder, shares_gpu)

    after_import("torch", install)


def _refuse(folder: Path, text: str) -> NoReturn:
    """End the run with a usage failure, at a time when the process has no recorder yet."""
    try:
        from ...core.failure import Unusable
        from ...record.live import channel, messages

        channel.send(channel.connect(folder), messages.Failed(Unusable(message=text), ""))
    except Exception:  # The run is over, or these imports need a module that is still loading.
        print(f"gradcheck: {text}", file=sys.stderr, flush=True)
    os._exit(1)


def _share_gpus(gpus: int) -> bool:
    """If there are more ranks than GPUs, give this rank a shared GPU and return True."""
    if not 0 < gpus < number_in("LOCAL_WORLD_SIZE"):
        return False
    os.environ.update(on_shared_gpu(launched_rank(), number_in("LOCAL_RANK") % gpus))
    return True
