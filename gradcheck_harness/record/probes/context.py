"""Which module and which pass the running code belongs to, also in a backward pass."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ...core.origin import Phase
from .events import Kind, ProbeEvent, Site
from .log import ProbeLog


class _Owner(NamedTuple):
    """The module's call and the line that made some nodes of the autograd graph."""

    module: str = ""
    call: int = 0
    site: Site = ()
    event: int | None = None


class _Call(NamedTuple):
    """A module's call that is under way."""

    module: str
    call: int
    node: int | None
    """The node of the backward pass that makes the call, as activation checkpointing does."""


class Context:
    """Follows the calls of modules, and remembers which of them made each autograd node.

    Autograd numbers its nodes consecutively in each thread, so the backward pass must run in the
    thread of the forward pass.
    """

    def __init__(self, log: ProbeLog) -> None:
        self._log = log
        self._stack: list[_Call] = []
        self._calls = Counter[tuple[int, str]]()
        self._ends, self._owners = [next_node_number()], [_Owner()]
        """Each owner has the nodes whose numbers lie between the previous end and its own."""
        self.parameter_owners: dict[int, str] = {}
        """The module of each parameter, by the parameter's id."""

    def event(self, kind: Kind, name: str, site: Site, is_update: bool = False) -> ProbeEvent:
        """Return an event for the running code. `site` may be empty in a backward pass."""
        node: Any = torch._C._current_autograd_node()
        if self._stack and self._stack[-1].node == _number_of(node):
            module, call, _ = self._stack[-1]
            phase: Phase = "forward" if node is None else "recomputation"
            return ProbeEvent(kind, name, phase, module, call, site)
        if node is None:
            return ProbeEvent(kind, name, "update" if is_update else "", site=site)
        owner = self._owner_of(node)
        where = owner.module, owner.call, site or owner.site
        return ProbeEvent(kind, name, "backward", *where, forward_event=owner.event)

    def claim_nodes(self, event: ProbeEvent) -> None:
        """Attribute the nodes that have been made since the last claim to the next event."""
        if (end := next_node_number()) > self._ends[-1]:
            position = None if self._log.capture else self._log.position
            self._ends.append(end)
            self._owners.append(_Owner(event.module, event.call, event.site, position))

    @contextmanager
    def calling(self, module: str, site: Site) -> Iterator[None]:
        """Mark the call of a module."""
        outer = self.event("enter", "", site)
        self.claim_nodes(outer)
        node, call = _number_of(torch._C._current_autograd_node()), outer.call
        if node is None and not self._log.capture:
            self._calls[key := (self._log.current_step(), module)] += 1
            call = self._calls[key]
        self._stack.append(_Call(module, call, node))
        try:
            yield
        finally:
            self._stack.pop()

    def _owner_of(self, node: Any) -> _Owner:
        if node.name() == "torch::autograd::AccumulateGrad":
            return _Owner(self.parameter_owners.get(id(node.variable), ""))
        index = bisect_right(self._ends, node._sequence_nr())
        return self._owners[index] if index < len(self._owners) else _Owner()


def next_node_number() -> int:
    """Return the number that autograd will give to the next node that this thread makes."""
    return torch._C._autograd._get_sequence_nr()


def _number_of(node: Any) -> int | None:
    return None if node is None else int(node._sequence_nr())
