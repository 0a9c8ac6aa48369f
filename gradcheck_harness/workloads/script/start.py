"""Turning a forked child into one run of the user's command or function."""

import atexit
import gc
import json
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch

from ...core.case import Case
from ...core.launch import Launch
from ...process.command.runs import Caches
from . import startup

_INJECT = str(Path(__file__).with_name("inject"))
UNLESS_SET = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "TORCHINDUCTOR_DETERMINISTIC": "1",
    "WANDB_MODE": "disabled",
}


def become(case: Case, launch: Launch, graphs: bool, folder: Path, caches: Caches) -> NoReturn:
    """Run the command or the function, with the recorder in each of its Python processes."""
    environment = UNLESS_SET | launch.environment
    settings = {
        "folder": str(folder),
        "seed": case.seed,
        "gpus": len(launch.gpus),
        "caches": caches,
    }
    environment[startup.SETTINGS] = json.dumps(settings)
    environment["PYTHONPATH"] = os.pathsep.join(
        filter(None, [_INJECT, environment.get("PYTHONPATH")])
    )
    if not launch.gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    if launch.function is not None:
        _call(launch.function, graphs, environment)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    command = case.command if graphs else case.eager_command or case.command
    os.execve("/bin/sh", ["sh", "-c", command], environment)


def as_new_python(environment: dict[str, str]) -> None:
    """Undo what the worker has set, which spares a fork the seconds that its imports take."""
    os.environ.clear()
    os.environ.update(environment)
    atexit._clear()
    gc.enable()
    torch.autograd.set_multithreading_enabled(True)
    inductor: Any = sys.modules.get("torch._inductor.config")
    if hasattr(inductor, "deterministic"):  # it has read its variable already
        inductor.deterministic = True


def _call(function: bytes, graphs: bool, environment: dict[str, str]) -> NoReturn:
    as_new_python(environment)
    sys.argv = ["verify_training"]
    startup.start()
    code = 0
    try:
        pickle.loads(function)(graphs)
    except SystemExit as end:
        code = end.code if isinstance(end.code, int) else int(end.code is not None)
    except BaseException as error:
        traceback.print_exc()
        code, sys.last_value = 1, error
    sys.stdout.flush()
    atexit._run_exitfuncs()
    os._exit(code)
