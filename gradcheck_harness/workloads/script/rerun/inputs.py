"""Deciding which values a block is run with: the current ones, or those of its capture.

The current ones are the rule, because a graph that misses a change is the fault to be found. But a
script often reuses a variable for something else once a graph has been captured, and the block must
not see that.
"""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ....record.live.places import Place
from ..recording.slots import MISSING, PLAIN, Slot, same
from ..recording.variables import address_of, version_of
from .survey import Survey
from .writes import is_tensor, tensors_of


@dataclass
class _Input:
    """What one slot held at a capture."""

    name: str
    value: Any
    tensors: list[Tensor]
    """The tensors in the value that the graph reads."""
    versions: list[int] = field(default_factory=list)
    overruled: Any = MISSING
    """The later value that was last set aside in favour of the captured one."""

    def was_filled(self) -> bool:
        """Return whether the script has written to the tensors since the block last ran."""
        return self.versions != list(map(version_of, self.tensors))


@dataclass(eq=False)
class Inputs:
    """The values that one block found at its capture."""

    place: Place
    updates: int
    """How many updates the script had made before the capture."""
    reads: Container[int]
    """The addresses of the tensors that the graph reads."""
    variables: set[Slot]
    """The variables that the block names."""
    doubt: Callable[[str], None]
    """Reports a choice that may not be the one which the script's author meant."""
    constants: dict[Slot, Any] = field(default_factory=dict)
    """The values that the block is always run with."""
    _known: dict[Slot, _Input] = field(default_factory=dict)

    def note_inputs(self, survey: Survey) -> None:
        """Remember the block's variables, and every slot that holds a tensor which it reads."""
        read = (Slot(h, k) for h, k, v in survey.slots() if address_of(v) in self.reads)
        self.note(survey, [*self.variables, *read])

    def note(self, survey: Survey, slots: Iterable[Slot]) -> None:
        """Remember what these slots held at the capture, unless that is already known."""
        for slot in slots:
            value = survey.value(slot)
            is_weight = slot.is_gradient or issubclass(type(value), Parameter)
            if (
                value is MISSING
                or slot in self._known
                or (is_weight and slot not in self.variables)
            ):
                continue
            read = [tensor for _, tensor in tensors_of(value) if address_of(tensor) in self.reads]
            self._known[slot] = _Input(survey.name(slot), value, read, [*map(version_of, read)])

    def tensors(self) -> dict[str, Tensor]:
        """Return each tensor that the graph reads, by its expression at the capture."""
        found: dict[int, tuple[str, Tensor]] = {}
        for known in sorted(self._known.values(), key=lambda known: not is_tensor(known.value)):
            for path, tensor in tensors_of(known.value) if known.tensors else ():
                if address_of(tensor) in self.reads:
                    name = known.name + "".join(f"[{key!r}]" for key in path)
                    found.setdefault(id(tensor), (name, tensor))
        return dict(found.values())

    def note_versions(self) -> None:
        """Start watching anew for the script's writes to the inputs."""
        for known in self._known.values():
            known.versions = list(map(version_of, known.tensors))

    def to_restore(
        self, others: list["Inputs"], assigned: Container[Slot], latest: Callable[[Any], Any]
    ) -> dict[Slot, Any]:
        """Return the slots that get their captured value back for a run, with those values.

        `others` belong to the other live graphs. The slots that blocks assign to are left alone.
        `latest` replaces any graph's outputs in a value by their latest counterparts.
        """
        restored = {s: latest(v) for s, v in self.constants.items() if s.get() is not latest(v)}
        for slot, known in self._known.items():
            then, now = latest(known.value), slot.get()
            if not same(then, now) and slot not in assigned and slot not in restored:
                is_output = then is not known.value  # Another graph fills it.
                if is_output or self._is_reused(slot, known, now, others):
                    restored[slot], known.overruled = then, now
        return restored

    def _is_reused(self, slot: Slot, known: _Input, now: Any, others: list["Inputs"]) -> bool:
        """Return whether a slot's new value is meant for something other than this graph."""
        if now is MISSING:
            return slot in self.variables
        rivals = {
            other: other._known[slot].value
            for other in others
            if slot in other._known and not same(other._known[slot].value, known.value)
        }
        is_a_rivals = any(same(now, value) for value in rivals.values())
        if known.tensors:
            if is_a_rivals or now is known.overruled:
                return True
            if known.was_filled() and _could_replace(known.value, now):
                self.doubt(
                    f"`{known.name}` holds other values than the tensor that the graph reads, "
                    "which the script also fills. The reference used the tensor that is filled."
                )
            return known.was_filled() or (bool(rivals) and not _could_replace(known.value, now))
        set_up_together = [rival for rival in rivals if rival.updates == self.updates]
        if set_up_together and is_a_rivals:
            return True
        if any(rival.place == self.place for rival in set_up_together):  # It is a loop's variable.
            return slot in self.variables
        if not any(rival.place == self.place for rival in rivals):
            return False
        if type(known.value) not in PLAIN:
            return is_a_rivals or slot in self.variables
        if is_a_rivals and slot in self.variables:
            self.doubt(
                f"`{known.name}` was {known.value!r} at the capture, and now has the value of a "
                "later capture on the same line. The reference kept the first value."
            )
        return is_a_rivals and slot in self.variables


def _could_replace(then: Any, now: Any) -> bool:
    """Return whether a tensor is of the same form as another, and has other values."""
    if not (is_tensor(then) and is_tensor(now)):
        return False
    is_alike = (then.shape, then.dtype, then.device) == (now.shape, now.dtype, now.device)
    return is_alike and not torch.equal(then, now)
