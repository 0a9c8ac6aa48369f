"""Turning a forked child into one run of the user's command or function."""

import atexit
import json
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

from ...core.launch import Launch
from ...process.command.environment import UNLESS_SET
from ...process.command.forked import as_new_python
from ...process.command.runs import Caches
from . import startup
from .case import ScriptCase

_INJECT = str(Path(__file__).with_name("inject"))


def become(
    case: ScriptCase, launch: Launch, graphs: bool, folder: Path, caches: Caches
) -> NoReturn:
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
    os.execve("/bin/sh", ["sh", "-c", case.command], environment)


def _call(function: bytes, graphs: bool, environment: dict[str, str]) -> NoReturn:
    """Call the user's pickled function as if it were a script, and exit."""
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
