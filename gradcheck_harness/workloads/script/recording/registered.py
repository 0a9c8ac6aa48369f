"""The parameters and buffers of every live model, besides those that an optimizer updates."""

from collections import defaultdict, deque
from collections.abc import Iterator

from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from ....record.live.inventory import Registered
from ....record.live.link import Link
from ....record.live.tensors import has_values
from ....record.recorder import Role
from .models import Models, named_parts, own_tensors
from .names import expressions_by_id, prefix_of, trained_models, unique


class RegisteredTensors:
    """Names and reads these tensors.

    Each is identified by its module and its attribute, since the script may replace a buffer.
    """

    def __init__(self, link: Link, models: Models) -> None:
        self._link, self._models = link, models
        self._entries = WeakIdKeyDictionary()
        """For each module, the entry of each of its attributes."""

    def read(self, trained: set[int], may_collect: bool) -> dict[Registered, Tensor]:
        """Return the tensors whose ids are not among the trained ones."""
        if may_collect and self._has_new(trained):
            self._models.collect_garbage()
        if self._has_new(trained):
            self._name_new(trained)
        found = {self._entries[module][name]: t for module, name, t in self._slots(trained)}
        self._models.hold()
        return found

    def _slots(self, trained: set[int]) -> Iterator[tuple[Module, str, Tensor]]:
        seen = set(trained)
        for module in self._models.alive():
            for name, tensor in own_tensors(module):
                if id(tensor) not in seen and has_values(tensor):
                    seen.add(id(tensor))
                    yield module, name, tensor

    def _has_new(self, trained: set[int]) -> bool:
        return any(name not in self._entries.get(m, ()) for m, name, _ in self._slots(trained))

    def _name_new(self, trained: set[int]) -> None:
        new = [
            slot for slot in self._slots(trained) if slot[1] not in self._entries.get(slot[0], ())
        ]
        prefixes, known = self._prefixes(trained), self._link.inventory.registered
        texts = (prefixes.get(id(m), f"{type(m).__name__}.") + name for m, name, _ in new)
        names = unique(texts, {entry.name for entry in known})
        entries = [self._entry(text, *slot) for text, slot in zip(names, new, strict=True)]
        for (module, name, _), entry in zip(new, self._as_in_first_run(entries), strict=True):
            self._entries.setdefault(module, {})[name] = entry
            known.append(entry)

    def _prefixes(self, trained: set[int]) -> dict[int, str]:
        """Return the prefix of the names of each module's tensors, by the module's id."""
        expressions = expressions_by_id()
        others = [(model, prefix_of(model, expressions)) for model in self._models.outermost()]
        found: dict[int, str] = {}
        for model, start in (*trained_models(self._models, trained, expressions), *others):
            for path, module in named_parts(model):
                found.setdefault(id(module), start + path)
        return found

    def _entry(self, text: str, module: Module, name: str, tensor: Tensor) -> Registered:
        signature = type(module).__name__, name, tuple(tensor.shape), self._link.recorder.step
        if name in module._parameters:
            is_trained = tensor.is_leaf and tensor.grad is not None
            return Registered(text, "weight" if is_trained else "state", "parameter", signature)
        is_saved = name not in getattr(module, "_non_persistent_buffers_set", ())
        role: Role = "buffer" if is_saved else "loose"
        return Registered(text, "state", role, signature)

    def _as_in_first_run(self, entries: list[Registered]) -> list[Registered]:
        """Return the first run's entry for each entry, matched by name or else by signature.

        The names differ if only one run wraps a model, or keeps it in another variable.
        """
        if not (first := self._link.first_inventory):
            return entries
        taken = {entry.name for entry in self._link.inventory.registered}
        free = {entry.name: entry for entry in first.registered if entry.name not in taken}
        matched = {entry: free.pop(entry.name) for entry in entries if entry.name in free}
        alike = defaultdict[object, deque[Registered]](deque)
        for entry in free.values():
            alike[entry.signature].append(entry)
        for entry in entries:
            if entry not in matched and alike[entry.signature]:
                matched[entry] = alike[entry.signature].popleft()
        return [matched.get(entry, entry) for entry in entries]
