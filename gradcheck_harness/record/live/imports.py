"""Acting on a module as soon as the checked program has imported it. Imports no torch."""

import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ...core.patches import PATCHES, Make, patch


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with the module as soon as it is loaded, before its importer continues."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


def patch_on_import(name: str, make: Make | Mapping[str, Make]) -> None:
    """Apply a registered patch as soon as the module of its first target has been imported."""
    first, *_ = *PATCHES[name].targets, *PATCHES[name].optional
    after_import(first.partition(":")[0], lambda _: patch(name, make))


class _Watcher:
    """An import finder that leaves the loading of one module to the others, and acts afterwards."""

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
