"""What each Python process of the command does before its script's first line. Imports no torch."""

import importlib
import json
import os
import random
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

SETTINGS = "GRADCHECK_SCRIPT"
"""The variable that holds, as JSON, the run's `folder` and `seed`, and the number of `gpus`."""
_ONE_GPU_FOR_RANKS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_GRAPH_REGISTER": "0",
}


def start() -> None:
    if SETTINGS not in os.environ:
        return
    settings = json.loads(os.environ[SETTINGS])
    shares_gpu = _share_gpus(settings["gpus"])
    seed = (settings["seed"] + number_in("RANK", 0)) % 2**32  # or all ranks would draw one batch
    random.seed(seed)
    after_import("numpy.random", lambda module: module.seed(seed))

    def install(_: ModuleType) -> None:
        agent = importlib.import_module(f"{__package__}.agent")
        agent.install(settings["folder"], seed, shares_gpu)

    after_import("torch", install)


def number_in(variable: str, default: int) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else default


def on_shared_gpu(rank: int, gpu: int) -> dict[str, str]:
    """NCCL refuses two ranks on one GPU, unless each seems to be on a host of its own."""
    return _ONE_GPU_FOR_RANKS | {"LOCAL_RANK": str(gpu), "NCCL_HOSTID": f"gradcheck-rank-{rank}"}


def _share_gpus(gpus: int) -> bool:
    if not 0 < gpus < number_in("LOCAL_WORLD_SIZE", 1):
        return False
    os.environ.update(on_shared_gpu(number_in("RANK", 0), number_in("LOCAL_RANK", 0) % gpus))
    return True


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call it with the module as soon as that has run, before its importer goes on."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))
        spec = next(filter(None, found), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_then_act(module: ModuleType) -> None:
                run(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._action(module)

            spec.loader.exec_module = run_then_act  # type: ignore[method-assign]
        return spec
