"""What a captured block assigns, and the tensors that it leaves there for the script."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..recording.slots import MISSING, Slot, contents, same
from ..recording.variables import address_of
from .survey import Survey

Path = tuple[Any, ...]
"""The keys that lead from a value to a tensor inside it."""


def is_tensor(value: Any) -> bool:
    """Return whether a value is a tensor, without running any code of its class."""
    return issubclass(type(value), Tensor)


@dataclass(eq=False)
class BlockOutput:
    """A tensor that the capture made and that the script still holds."""

    path: Path
    captured: Tensor
    has_new_memory: bool
    """False for a view of a tensor from before the capture."""
    latest: Tensor
    """What the block made in its place when it last ran."""

    def fill(self) -> None:
        """Copy the latest values to the captured tensor, as a replay does."""
        captured, latest = self.captured, self.latest
        if self.has_new_memory and latest is not captured and latest.shape == captured.shape:
            # An expanded tensor can only be written through one of its repeats.
            strides = captured.stride() if captured.layout == torch.strided else ()
            once = tuple(slice(None if stride else 1) for stride in strides)
            with torch.inference_mode(captured.is_inference()), torch.no_grad():
                target, source = captured.data, latest
                if 0 in strides:
                    target, source = target[once], source[once]
                target.copy_(source)


Replaced = list[tuple[BlockOutput, Tensor]]
"""The outputs of one run, each with the tensor that it was before that run."""


@dataclass(eq=False)
class Write:
    """A slot that the block assigns to."""

    slot: Slot
    name: str
    before: Any
    """The value before the capture."""
    last: Any
    """The value that the block left there when it last ran."""
    outputs: list[BlockOutput] = field(default_factory=list)
    restarts: bool = False
    """Whether each run starts from `before`, as `x = layer(x)` does from the graph's input."""

    @property
    def changes_type(self) -> bool:
        """Whether the capture replaced a value by another kind, such as a tuple by a tensor."""
        kinds = {float if type(value) is int else type(value) for value in (self.before, self.last)}
        return self.before is not None and self.before is not MISSING and len(kinds) > 1

    def is_untouched(self) -> bool:
        """Return whether the slot still holds what the block left there."""
        return same(self.slot.get(), self.last)

    def undo(self) -> None:
        """Take back the capture's assignment, since an eager program would not have made it."""
        if self.is_untouched():
            self.slot.set(self.before)
            self.last = self.slot.get()

    def prepare(self) -> None:
        """Note whatever `collect` needs to know of the moment before a run."""

    def collect(self) -> Any:
        """Return what a run has just assigned."""
        self.last = self.slot.get()
        return self.last


@dataclass(eq=False)
class Resize(Write):
    """A list whose length the block changes. `before` and `last` hold copies of its items.

    Items that the block appends to an empty list, or to other graphs' outputs, are outputs too, and
    each run replaces them. Any other list is a history, and goes on growing.
    """

    holds_outputs: bool = False
    _captured: int = 0
    _length: int = 0

    def is_untouched(self) -> bool:
        now = list(self.slot.holder)
        return len(now) == len(self.last) and all(map(same, now, self.last))

    def undo(self) -> None:
        self._captured = len(self.last) - len(self.before)
        if not self.holds_outputs and self.is_untouched():
            self._replace(self.before)

    def prepare(self) -> None:
        self._length = len(self.slot.holder)

    def collect(self) -> Any:
        items, start = list(self.slot.holder), self.slot.key
        earlier, added = items[: self._length], items[self._length :]
        if self.holds_outputs and len(added) == self._captured <= len(earlier) - start:
            earlier[start : start + len(added)] = added
            self._replace(earlier)
        return added or items[start:]

    def _replace(self, items: list[Any]) -> None:
        self.slot.holder.clear()
        self.slot.holder.extend(items)


def writes_between(
    before: Survey, after: Survey, variables: Iterable[Slot], is_output: Callable[[Any], bool]
) -> list[Write]:
    """Return what a capture has assigned, including the `variables` that kept their values.

    `is_output` tells whether a tensor is the output of an earlier graph.
    """
    old_memory = set(map(address_of, before.tensors())) - {0}
    writes: list[Write] = []
    resized: set[int] = set()
    for slot in dict.fromkeys([*before.changes(after), *variables]):
        then, now = before.items_of(slot.holder), after.items_of(slot.holder)
        if issubclass(type(slot.holder), list | deque) and len(then) != len(now):
            if id(slot.holder) in resized:
                continue
            resized.add(id(slot.holder))
            slot, old, new = Slot(slot.holder, len(then)), [*then.values()], [*now.values()]
            is_static = all(is_output(t) for _, t in tensors_in(old, lambda _: True))
            write: Write = Resize(slot, before.name(slot), old, new, holds_outputs=is_static)
            assigned = new[len(old) :]
        else:
            write = Write(
                slot, before.name(slot), before.value(slot), assigned := after.value(slot)
            )
        write.outputs = [
            BlockOutput(path, tensor, address_of(tensor) not in old_memory, tensor)
            for path, tensor in tensors_in(assigned, lambda value: value not in before)
        ]
        writes.append(write)
    return writes


def tensors_in(value: Any, may_enter: Callable[[Any], bool]) -> Iterator[tuple[Path, Tensor]]:
    """Yield the tensors in a value, each with its path. `may_enter` limits the search."""
    waiting, seen = deque([((), value)]), set[int]()
    while waiting:
        path, found = waiting.popleft()
        if id(found) not in seen and may_enter(found) and not issubclass(type(found), type):
            seen.add(id(found))
            if is_tensor(found):
                yield path, found
            inner = contents(found).items()
            waiting += [((*path, key), v) for key, v in inner if key != "__globals__"]  # type: ignore[misc]


def tensors_of(value: Any) -> Iterator[tuple[Path, Tensor]]:
    """Yield the tensors in a value, entering only tensors and plain dicts, lists and tuples."""
    return tensors_in(value, lambda v: is_tensor(v) or type(v) in (dict, list, tuple))


def follow(value: Any, path: Path) -> Any:
    """Return what a path leads to from a value, or `MISSING`."""
    for key in path:
        value = contents(value).get(key, MISSING)
    return value
