"""Every `nn.Module` that the script has made and that is still alive."""

import gc
import weakref
from collections.abc import Callable, Iterator
from functools import wraps
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ....core.patches import patch
from ....record.live.compiler import is_tracing, skipped

_WRAPPER_PARTS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Models:
    """Tracks the live modules, whether they were built, copied or unpickled."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._numbers = count()
        self._held: list[Module] = []
        patch("module construction", self._noting)

    def _noting(self, method: Callable[..., None]) -> Callable[..., None]:
        def note(module: Module, *args: Any, **kwargs: Any) -> None:
            method(module, *args, **kwargs)
            if not torch.compiler.is_compiling() and not is_tracing():
                self._alive[next(self._numbers)] = module

        return wraps(method)(skipped(note))

    def alive(self) -> list[Module]:
        """Return the live modules, in the order in which they were made."""
        return list({id(module): module for module in list(self._alive.values())}.values())

    def outermost(self) -> list[Module]:
        """Return the live modules that are not submodules of another."""
        alive = self.alive()
        inner = {id(child) for module in alive for child in module._modules.values()}
        return [module for module in alive if id(module) not in inner]

    def hold(self) -> None:
        """Keep the modules alive until the next call, so that a local one can be read at exit."""
        self._held.clear()
        self._held = self.alive()

    def collect_garbage(self) -> None:
        """Free the modules that only a reference cycle holds, at the same point in every run."""
        self._held.clear()
        gc.collect()


def own_tensors(module: Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters and buffers of the module itself, without those of its submodules."""
    for registry in (module._parameters, module._buffers):
        yield from ((name, tensor) for name, tensor in registry.items() if tensor is not None)


def named_parts(model: Module) -> Iterator[tuple[str, Module]]:
    """Yield a model's modules with their prefixes, without the wrappers of DDP and the compiler."""
    wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    while isinstance(model, wrappers) or "_orig_mod" in model._modules:
        inner = model._modules["module" if isinstance(model, wrappers) else "_orig_mod"]
        if inner is None:
            break
        model = inner
    for path, module in Module.named_modules(model):
        parts = (part for part in path.split(".") if part and part not in _WRAPPER_PARTS)
        yield "".join(f"{part}." for part in parts), module


def named_parameters(model: Module) -> dict[int, tuple[str, Tensor]]:
    """Return a model's parameters by their `id`, each under its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in named_parts(model):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                found.setdefault(id(parameter), (prefix + name, parameter))
    return found
