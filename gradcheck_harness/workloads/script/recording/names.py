"""The names under which the script knows the parameters that it trains."""

import weakref
from collections.abc import Callable, Container, Iterable
from itertools import count

from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from ....record.live.link import Link
from ....record.live.messages import Inventory, Names
from ....record.live.tensors import Named
from .models import Models, named_parameters, named_parts
from .reachable import reachable, script_variables


class Namer:
    """Gives each parameter one name for the whole run."""

    def __init__(self, link: Link, models: Models, listed_in: Callable[[Inventory], Names]) -> None:
        """`listed_in` picks this namer's part of an inventory."""
        self._link, self._models, self._listed_in = link, models, listed_in
        self._names = WeakIdKeyDictionary()
        self._parameters: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()

    def known(self) -> Named:
        """Return all the live parameters that have been named."""
        return dict(self._parameters)

    def named(
        self, parameters: list[Tensor], trained: Callable[[], set[int]], owner: object
    ) -> Named:
        """Return an optimizer's parameters by name. `trained` gives the ids of all trained ones."""
        if new := [parameter for parameter in parameters if parameter not in self._names]:
            self._name(new, trained(), owner)
        return {self._names[parameter]: parameter for parameter in parameters}

    def _name(self, new: list[Tensor], trained: set[int], owner: object) -> None:
        known, expressions = self._listed_in(self._link.inventory), expressions_by_id()
        found: dict[int, str] = {}
        for model, prefix in trained_models(self._models, trained, expressions):
            found = {key: prefix + n for key, (n, _) in named_parameters(model).items()} | found
        label = expressions.get(id(owner)) or type(owner).__name__
        variables = {key: text for key, text in expressions.items() if text.isidentifier()}
        names = [
            found.get(id(p)) or variables.get(id(p)) or f"{label}.parameter{len(known) + number}"
            for number, p in enumerate(new, 1)
        ]
        taken, shapes = {name for name, _ in known}, [tuple(p.shape) for p in new]
        names = unique(names, taken)
        # A graphed script may wrap its model in a module of its own, and so lengthen the names.
        first = self._listed_in(self._link.first_inventory or Inventory())[len(known) :][: len(new)]
        if [shape for _, shape in first] == shapes and set(names) != {name for name, _ in first}:
            names = [name for name, _ in first]
        known += zip(names, shapes, strict=True)
        self._names.update(zip(new, names, strict=True))
        self._parameters.update(zip(names, new, strict=True))


def unique(names: Iterable[str], taken: Container[str]) -> list[str]:
    """Return the names, with `#2`, `#3` and so on after each that is taken or repeated."""
    found: dict[str, None] = {}
    for name in names:
        spellings = (f"{name}#{number}" if number > 1 else name for number in count(1))
        found[next(s for s in spellings if s not in taken and s not in found)] = None
    return list(found)


def expressions_by_id() -> dict[int, str]:
    """Return what the script calls each object that its variables lead to."""
    return {id(found.value): found.text for found in reachable(script_variables())}


def trained_models(
    models: Models, trained: set[int], expressions: dict[int, str]
) -> list[tuple[Module, str]]:
    """Return the models that hold these parameters, each with the prefix of its names.

    Where several models train, the prefix is the model's variable. Otherwise it is empty.
    """
    held = [
        (model, {key: name for key, (name, _) in named_parameters(model).items() if key in trained})
        for model in models.outermost()
    ]
    owners, left = [], set(trained)
    for model, names in sorted(held, key=lambda pair: (-len(pair[1]), sorted(pair[1].values()))):
        if not left.isdisjoint(names):
            owners.append(model)
            left -= set(names)
    return [(model, prefix_of(model, expressions) if owners[1:] else "") for model in owners]


def named_modules(
    models: Models, trained: Callable[[], Named]
) -> tuple[list[tuple[str, Module]], Named]:
    """Return the modules with their names, and the trained parameters.

    The parameters' names are the same in every run, even if one run wraps its model. So a module is
    named after a parameter that it holds, or else after its parent.
    """
    parameters = trained()
    known, expressions = {id(p): name for name, p in parameters.items()}, expressions_by_id()
    found: list[tuple[str, Module]] = []
    others: list[tuple[str, Module]] = []
    for model in models.outermost():
        parts = dict(named_parts(model))
        prefixes: dict[str, str] = {}
        for path, (name, _) in (
            (known.get(key, ""), own) for key, own in named_parameters(model).items()
        ):
            while path and name and path.rpartition(".")[2] == name.rpartition(".")[2]:
                path, name = path.rpartition(".")[0], name.rpartition(".")[0]
                prefixes.setdefault(f"{name}.".lstrip("."), f"{path}.".lstrip("."))
        is_trained = bool(prefixes)
        prefixes.setdefault("", "" if is_trained else prefix_of(model, expressions))
        for own, module in parts.items():
            parent, _, attribute = own.removesuffix(".").rpartition(".")
            inherited = prefixes.get(f"{parent}.".lstrip("."), "") + f"{attribute}."
            name = prefixes.setdefault(own, inherited).removesuffix(".")
            (found if is_trained else others).append((name, module))
    return [*found, *others], parameters


def prefix_of(model: Module, expressions: dict[int, str]) -> str:
    """Return the start of the names of a model's tensors: its variable, or else its class."""
    return f"{expressions.get(id(model)) or type(model).__name__}."
