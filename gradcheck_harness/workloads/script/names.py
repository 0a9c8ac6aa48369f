"""The names that the model gives an optimizer's parameters."""

import gc
from collections.abc import Iterable, Iterator
from itertools import count

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .link import Link
from .places import user_frames

_WRAPPER_PARTS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


class Namer:
    def __init__(self, link: Link) -> None:
        self._link, self._names = link, WeakIdKeyDictionary()

    def parameters_of(self, optimizer: Optimizer) -> dict[str, Tensor]:
        parameters = _parameters(optimizer)
        if new := [parameter for parameter in parameters if parameter not in self._names]:
            self._name(new, optimizer)
        return {self._names[parameter]: parameter for parameter in parameters}

    def _name(self, new: list[Tensor], optimizer: Optimizer) -> None:
        found, known = _names_in_models(), self._link.names
        label = _variable(optimizer) or type(optimizer).__name__
        names = [
            found.get(id(p)) or _variable(p) or f"{label}.parameter{len(known) + number}"
            for number, p in enumerate(new, 1)
        ]
        taken, shapes = {name for name, _ in known}, [tuple(p.shape) for p in new]
        for index, name in enumerate(names):
            spellings = (f"{name}#{number}" if number > 1 else name for number in count(1))
            names[index] = next(spelling for spelling in spellings if spelling not in taken)
            taken.add(names[index])
        # A graphed script may wrap its model in a module of its own, and so lengthen the names.
        first = self._link.first_names[len(known) :][: len(new)]
        if [shape for _, shape in first] == shapes and set(names) != {name for name, _ in first}:
            names = [name for name, _ in first]
        known += zip(names, shapes, strict=True)
        self._names.update(zip(new, names, strict=True))


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    groups = vars(optimizer).get("param_groups") or getattr(optimizer, "param_groups", ())
    return list({id(p): p for group in groups for p in group["params"]}.values())


def _names_in_models() -> dict[int, str]:
    """Return names by `id`. Where several models train, each name begins with its model's."""
    # By its type, since `isinstance` would wake lazy proxies.
    alive = [item for item in gc.get_objects() if issubclass(type(item), Module | Optimizer)]
    trained = {id(p) for o in alive if isinstance(o, Optimizer) for p in _parameters(o)}
    models = [
        (model, {id(p): name for name, p in _named(model) if id(p) in trained})
        for model in _outermost(m for m in alive if isinstance(m, Module) and "_modules" in vars(m))
    ]
    owners: list[tuple[Module, dict[int, str]]] = []
    for model, names in sorted(models, key=lambda pair: (-len(pair[1]), sorted(pair[1].values()))):
        if own := {key: name for key, name in names.items() if key in trained}:
            owners.append((model, own))
            trained -= set(own)
    return {
        key: f"{_variable(model) or type(model).__name__}.{name}" if owners[1:] else name
        for model, names in owners
        for key, name in names.items()
    }


def _outermost(modules: Iterable[Module]) -> list[Module]:
    listed = list(modules)
    inner = {id(child) for module in listed for child in module._modules.values()}
    return [module for module in listed if id(module) not in inner]


def _named(model: Module) -> Iterator[tuple[str, Tensor]]:
    wrappers = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
    while (
        inner := model._modules.get("module" if isinstance(model, wrappers) else "_orig_mod")
    ) is not None:
        model = inner
    for name, parameter in Module.named_parameters(model):
        yield ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS), parameter


def _variable(value: object) -> str | None:
    """Return what the script calls it, in its outermost frame that has it."""
    for frame in reversed(user_frames()):
        for name, held in frame.f_locals.items():
            if held is value:
                return name
    return None
