"""Pairing each event of the eager run with the graphed run's event for the same work."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

from ...record.probes.events import Operand, ProbeEvent, Trace

COMPARED_KINDS = ("exit", "node", "gradient", "operation", "compiled")
_OF_OPERATIONS = ("operation", "compiled")
_Key = Callable[[ProbeEvent], Hashable | None]
"""Returns what two events must share to be paired, or None to leave an event for a later rule."""


class Pairing:
    """The pairs of two logs. Events are referred to by their positions.

    Either run has events that the other lacks, such as a warm-up or a copy into a graph's input,
    and the two may reach the same work through different lines. So events are paired by the
    strongest likeness first: their outputs, their inputs, their line, and last their shapes. Each
    rule pairs in execution order, in one pass over the logs.
    """

    def __init__(self, eager: Trace, graphed: Trace) -> None:
        self.eager, self.graphed = eager.events, list(graphed.events)
        self.of_eager: dict[int, int] = {}
        self.of_graphed: dict[int, int] = {}
        self._set_aside = self._merge_graphed_modules()
        self._set_aside |= self._warm_up() if graphed.has_own_warm_up else set()
        lines = {event.site for event in self.eager} & {event.site for event in self.graphed}
        for key in (
            lambda event: _if_known(event.outputs, _pass_of(event), event.site),
            lambda event: _if_known(event.inputs, _pass_of(event), event.site),
            lambda event: _if_known(event.outputs, _pass_of(event)),
            lambda event: _if_known(event.inputs, _pass_of(event)),
        ):
            self._pair_by(key, is_weak=False)
        for key in (
            lambda event: (_pass_of(event), _shapes(event), event.module, event.site),
            lambda event: (_pass_of(event), event.module, _line_of(event)),
            lambda event: (_pass_of(event), _shapes(event), event.site),
            lambda event: (
                (_pass_of(event), event.module, _shapes(event))
                if event.module or event.site not in lines
                else None
            ),
        ):
            self._pair_by(key, is_weak=True)

    def counterpart(self, index: int) -> ProbeEvent | None:
        """Return the graphed event that is paired with an eager one."""
        return self.graphed[self.of_eager[index]] if index in self.of_eager else None

    def graphed_work(self) -> list[ProbeEvent]:
        """Return the graphed run's events, without those of a warm-up."""
        return [event for index, event in enumerate(self.graphed) if index not in self._set_aside]

    def differs(self, index: int) -> bool:
        """Return whether an eager event has a counterpart with other outputs."""
        ours, theirs = self.eager[index], self.counterpart(index)
        if theirs is None:
            return False
        pairs = output_pairs(ours, theirs)
        return theirs.is_on_other_stream or any(b is None or unequal(a, b) for a, b in pairs)

    def enclosing_calls(self, index: int) -> Iterator[int]:
        """Yield the exits of the eager calls that an event is part of, from the innermost."""
        depth = 0
        for position in range(index, len(self.eager)):
            kind = self.eager[position].kind
            if kind == "exit" and not depth:
                yield position
            else:
                depth += (kind == "enter") - (kind == "exit")

    def _pair_by(self, key: _Key, is_weak: bool) -> None:
        """Pair the free events that share a key. A weak rule prefers those after the last pair."""
        waiting = defaultdict[Hashable, list[int]](list)
        for index, event in enumerate(self.graphed):
            is_free = index not in self.of_graphed and index not in self._set_aside
            if is_free and event.kind in COMPARED_KINDS and (own := key(event)) is not None:
                waiting[_identity(event), own].append(index)
        latest = -1
        for index, event in enumerate(self.eager):
            is_free = index not in self.of_eager and event.kind in COMPARED_KINDS
            if is_free and (found := waiting.get((_identity(event), key(event)))):
                position = bisect_right(found, latest) % len(found) if is_weak else 0
                self.of_eager[index] = other = found.pop(position)
                self.of_graphed[other] = index
            latest = self.of_eager.get(index, latest)

    def _merge_graphed_modules(self) -> set[int]:
        """Merge the two calls of each module whose `forward` replays a graph of that module.

        The outer call has the outputs that the program gets, and the inner one has what the graph
        computes with. Return the positions of the inner calls.
        """
        inner: list[int | None] = [None]
        merged = set()
        for index, event in enumerate(self.graphed):
            if event.kind == "enter":
                inner.append(None)
            elif event.kind == "exit" and inner[1:]:
                twin = inner.pop()
                if twin is not None and (own := self.graphed[twin]).module == event.module:
                    self.graphed[index] = own._replace(outputs=event.outputs, site=event.site)
                    merged.add(twin)
                inner[-1] = index if event.graph else inner[-1]
        return merged

    def _warm_up(self) -> set[int]:
        """Return the graphed run's surplus events that a graph repeats later in their step."""

        def work(event: ProbeEvent) -> Hashable:
            return _identity(event), _pass_of(event), _line_of(event)

        events = [pair for pair in enumerate(self.graphed) if pair[0] not in self._set_aside]
        surplus = Counter(work(event) for _, event in events)
        surplus.subtract(map(work, self.eager))
        first_replays = {work(event): index for index, event in reversed(events) if event.graph}
        found = set()
        for index, event in events:
            if index < first_replays.get(key := work(event), 0) and surplus[key] > 0:
                surplus[key] -= 1
                found.add(index)
            elif not event.graph and event.phase == "backward" and index - 1 in found:
                found.add(index)  # It is the rest of the warm-up's backward pass.
        return found


def unequal(ours: Operand, theirs: Operand) -> bool:
    """Return whether two tensors are known to differ."""
    if ours.checksum is None or theirs.checksum is None:
        return False
    return ours.value != theirs.value


def input_pairs(ours: ProbeEvent, theirs: ProbeEvent) -> Iterator[tuple[Operand, Operand]]:
    """Yield each input that both events have, from the eager run and from the graphed run."""
    graphed = {operand.label: operand for operand in theirs.inputs}
    return ((own, graphed[own.label]) for own in ours.inputs if own.label in graphed)


def output_pairs(ours: ProbeEvent, theirs: ProbeEvent) -> Iterator[tuple[Operand, Operand | None]]:
    """Yield each eager output with the graphed one. A node may leave out some of its gradients."""
    if ours.kind == "node":
        by_label = {operand.label: operand for operand in theirs.outputs}
        yield from ((operand, by_label.get(operand.label)) for operand in ours.outputs)
    else:
        yield from zip(ours.outputs, theirs.outputs, strict=False)


def _identity(event: ProbeEvent) -> Hashable:
    """Return what paired events always share. An operation may be called from any module."""
    return event.step, event.kind, event.name, event.kind in _OF_OPERATIONS or event.module


def _pass_of(event: ProbeEvent) -> str:
    """Return an event's phase. A graph of part of a module is captured outside that module."""
    return event.phase or "forward"


def _line_of(event: ProbeEvent) -> Hashable:
    """Return an operation's line. A module is known by its name, whichever line calls it."""
    return event.site if event.kind in _OF_OPERATIONS else ()


def _shapes(event: ProbeEvent) -> Hashable:
    return tuple(operand.shape for operand in event.outputs)


def _if_known(operands: Sequence[Operand], *more: Hashable) -> Hashable | None:
    values = tuple(operand.value for operand in operands if operand.checksum is not None)
    return (values, *more) if values else None
