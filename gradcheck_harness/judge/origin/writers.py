"""Finding the events that wrote a tensor's memory, or that selected it from a larger tensor."""

from collections.abc import Iterator, Sequence
from itertools import islice

from ...record.probes.events import Operand, ProbeEvent

_WRITING_KINDS = ("operation", "compiled", "write")
_NESTED_VIEWS = 4


def writers(events: Sequence[ProbeEvent], before: int, tensor: Operand) -> Iterator[int]:
    """Yield the positions of the earlier events that wrote a tensor, from the latest.

    A module or a node that returns the tensor counts only if no operation was seen to fill it.
    """
    returned_by = None
    for index in range(before - 1, -1, -1):
        event = events[index]
        if event.kind in ("view", "gradient") or not any(
            _overlap(own, tensor) for own in event.outputs
        ):
            continue
        if event.kind not in _WRITING_KINDS:
            returned_by = index
            continue
        is_unfilled = event.kind == "write" and not is_collective(event)
        yield returned_by if is_unfilled and returned_by is not None else index
        returned_by = None
    if returned_by is not None:
        yield returned_by


def last_writer(events: Sequence[ProbeEvent], before: int, tensor: Operand) -> int | None:
    """Return the position of the latest earlier event that wrote a tensor, if it was logged."""
    return next(writers(events, before, tensor), None)


def views_of(events: Sequence[ProbeEvent], before: int, tensor: Operand) -> list[int]:
    """Return the positions of the latest views that contain a tensor, in the same step."""
    step = events[before].step
    found = (
        index
        for index in range(before - 1, -1, -1)
        if events[index].kind == "view" and events[index].step == step
        if any(_contains(own, tensor) for own in events[index].outputs)
    )
    return list(islice(found, _NESTED_VIEWS))


def written_part(event: ProbeEvent, tensor: Operand) -> Operand:
    """Return the output of a writer that overlaps a tensor."""
    return next(own for own in event.outputs if _overlap(own, tensor))


def is_collective(event: ProbeEvent) -> bool:
    """Return whether an event is communication between ranks."""
    return event.kind == "write" and "collective" in event.name


def _overlap(one: Operand, other: Operand) -> bool:
    return max(one.memory.start, other.memory.start) < min(one.memory.stop, other.memory.stop)


def _contains(whole: Operand, part: Operand) -> bool:
    return whole.memory.start <= part.memory.start < part.memory.stop <= whole.memory.stop
