"""Starting the user's command with the recorder in each of its Python processes.

This module imports no torch, so that the first run can start while the fork server imports it.
"""

import json
import os
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from ...devices.machine import visible_gpus
from ...process.command.inside import UNLESS_SET
from ...process.command.methods import best_method
from ...process.command.started import Caches, HeadStart, StartedRun
from ...process.protection.caches import shared_caches
from . import startup
from .case import ScriptCase, plain_words

_INJECT = str(Path(__file__).with_name("inject"))
_PLAIN_PYTHON = re.compile(r"(\w+=\S* )*(\S*/)?(python[\d.]*|torchrun) ")
_first_run: list[HeadStart] = []
"""The run that the fork server has started. The first worker inherits it."""


@dataclass(frozen=True)
class ScriptCommand:
    """All that a run's processes start from. Equal commands can stand in for each other."""

    text: str
    seed: int
    environment: dict[str, str]
    gpus: int

    @classmethod
    def of(cls, case: ScriptCase, environment: dict[str, str], gpus: int) -> "ScriptCommand":
        """Return the command of a case."""
        return cls(case.command, case.seed, environment, gpus)

    @property
    def is_plain_python(self) -> bool:
        """Whether the command only starts Python or torchrun.

        Any other may do things that must not happen early, such as stopping an earlier job.
        """
        return bool(plain_words(self.text) and _PLAIN_PYTHON.match(self.text))

    def variables(self, folder: Path, caches: Caches) -> dict[str, str]:
        """Return the environment of the run with this private folder."""
        environment = UNLESS_SET | self.environment
        settings = {"folder": str(folder), "seed": self.seed, "gpus": self.gpus, "caches": caches}
        environment[startup.SETTINGS] = json.dumps(settings)
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [_INJECT, environment.get("PYTHONPATH")])
        )
        if not self.gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        return environment

    def __call__(self, folder: Path, caches: Caches) -> NoReturn:
        """Replace this process with the command."""
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve("/bin/sh", ["sh", "-c", self.text], self.variables(folder, caches))


def start_first_run(
    case: ScriptCase, environment: dict[str, str], device: str
) -> Callable[[], None]:
    """In the fork server, start a case's eager run. Return a function that lets go of that run."""
    gpus = 0 if device.lower() == "cpu" else len(visible_gpus())
    command = ScriptCommand.of(case.without_graphs(), environment, gpus)
    if command.is_plain_python:
        run = StartedRun(command, best_method(), shared_caches(environment))
        _first_run.append(HeadStart(run, command, best_method(), overlaps=False))
    return _let_go


def take_first_run() -> HeadStart | None:
    """Return the run that the fork server has started, if this is the first call."""
    return _first_run.pop() if _first_run else None


def _let_go() -> None:
    if first := take_first_run():
        first.run.let_go()
