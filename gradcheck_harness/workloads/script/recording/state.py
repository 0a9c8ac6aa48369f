"""Everything that training changes, other than the weights that its steps update."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator

from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from ....record.live.graphs import Graphs
from ....record.live.link import Link
from ....record.live.messages import Registered
from ....record.live.tensors import Named, has_values
from ....record.recorder import Key, Role
from .loose import LeftOut, LooseTensors
from .models import Models, named_parts, own_tensors
from .names import expressions_by_id, prefix_of, trained_models, unique


class RegisteredTensors:
    """Names and reads the modules' buffers, and their parameters that no step updates.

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


class TrainingState:
    """The buffers and the other parameters of all live models, and the loose tensors."""

    def __init__(self, link: Link, graphs: Graphs, models: Models) -> None:
        self._link, self._graphs, self._models = link, graphs, models
        self.trained: list[Callable[[], Named]] = []
        """Functions that return the weights which are recorded with their updates."""
        self.optimizer_state: Callable[[], list[Tensor]] = list
        self.is_left_out: LeftOut = lambda *_: False
        self.reset()

    def reset(self) -> None:
        """Forget all tensors, as a forked child must."""
        self._registered = RegisteredTensors(self._link, self._models)
        self._loose = LooseTensors(self._link, lambda *found: self.is_left_out(*found))

    def read(self, with_trained: bool, at_end: bool = False) -> dict[Key, Tensor]:
        """Return the state as it is now. `with_trained` adds the trained weights."""
        trained = {name: weight for named in self.trained for name, weight in named().items()}
        # A collection during a capture could free an old graph, which would break the new one.
        may_collect = not self._graphs.current
        registered = self._registered.read(set(map(id, trained.values())), may_collect)
        weights = list(trained.values())

        def not_loose() -> list[Tensor]:
            held = *registered.values(), *self.optimizer_state(), *self._graphs.sample_inputs
            return [*weights, *held]

        loose = self._loose.read(weights, not_loose, at_end)
        rank = self._link.rank
        found = {Key(e.name, e.kind, rank, e.role): tensor for e, tensor in registered.items()}
        names = {key.name for key in found}
        found |= {
            Key(n, "state", rank, role): t for (n, role), t in loose.items() if n not in names
        }
        if with_trained:
            found |= {
                Key(n, "weight", rank, "final"): w for n, w in trained.items() if has_values(w)
            }
        return found
