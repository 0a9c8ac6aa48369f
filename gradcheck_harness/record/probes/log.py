"""The log of one process's probes, whose checksums stay on the device until the run has ended."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch._C import _functorch

from ...core.limits import MAX_PROBED_EVENTS
from ...devices.emulation.recording import observe
from ..digest import checksum_on_device
from .events import Operand, ProbeEvent, Probing, Site

Defer = Callable[[Callable[[], None]], None]
"""Arranges for an action to be run after each replay of the graph that is being captured."""


@dataclass
class ProbedGraph:
    """The probes of one graph."""

    number: int
    defer: Defer
    stands_for_caller: Site = ()
    """For a graphed callable: the line of its capture, which each replay's line replaces."""
    events: int = 0
    checksums: list[Tensor] = field(default_factory=list)
    slots: Tensor | None = None
    """The checksums in one tensor, which each replay fills."""
    latest_replay: ProbeEvent | None = None
    first_slot: int | None = None
    """Where the log holds the checksums of the latest replay, once it has copied them."""


class ProbeLog:
    """Collects events. An event in a capture is logged again at each replay of that graph."""

    def __init__(
        self,
        probing: Probing,
        emulated: bool,
        current_step: Callable[[], int],
        unseen: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """`unseen` marks our own work, so that other watchers of a capture can ignore it."""
        self.emulated, self.current_step, self._unseen = emulated, current_step, unseen
        self._steps, self._thread = probing.steps, threading.get_ident()
        self.capture: ProbedGraph | None = None
        self.pauses = 0
        """While this is not zero, nothing is logged."""
        self.is_complete = True
        self._entries: list[tuple[ProbeEvent, int]] = []
        """Each event, with the position from which its slots are counted."""
        self._checksums: list[Tensor] = []
        self._slot_count = self._graph_count = self._replay_count = 0

    @property
    def is_on(self) -> bool:
        """Whether what runs now must be logged."""
        if self.pauses or not self.is_complete or threading.get_ident() != self._thread:
            return False
        return self.capture is not None or self.current_step() in self._steps

    @property
    def position(self) -> int:
        """The position that the next event outside a capture will have."""
        return len(self._entries)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Log nothing inside this block."""
        self.pauses += 1
        try:
            yield
        finally:
            self.pauses -= 1

    @contextmanager
    def own_work(self) -> Iterator[None]:
        """Mark the probes' own operations, which neither they nor the program may see."""
        with self.paused(), self._unseen(), torch._C.DisableTorchFunction(), torch.no_grad():
            yield

    def is_on_host(self, tensor: Tensor) -> bool:
        """Return whether no graph can contain work on this tensor."""
        return tensor.is_cpu and not self.emulated

    def operand(self, label: str, given: Tensor, with_value: bool = True) -> Operand:
        """Describe a tensor, and start the work on its checksum. Call this inside `own_work`."""
        tensor: Tensor = getattr(given, "_local_tensor", given)  # Unwraps a DTensor.
        dtype = str(tensor.dtype).removeprefix("torch.")
        if not (memory := _memory_of(tensor)):
            return Operand(
                label, dtype, () if tensor.is_nested else tuple(tensor.shape), (), memory
            )
        storage = tensor.untyped_storage().data_ptr()
        described = Operand(label, dtype, tuple(tensor.shape), tensor.stride(), memory, storage)
        if not with_value:
            return described
        if self.is_on_host(tensor) or (tensor.is_cpu and not self.capture):
            with torch._C._DisableTorchDispatch():
                checksum = torch._C.TensorBase.item(checksum_on_device(tensor))
            return described._replace(checksum=int(checksum))
        if self.capture and tensor.is_cuda and not torch.cuda.is_current_stream_capturing():
            return described
        # Dispatch modes slow down each operation of a checksum. Only emulated graphs need them.
        with nullcontext() if self.emulated else torch._C._DisableTorchDispatch():
            if self.capture:
                self.capture.checksums.append(self._in_graph(checksum_on_device, 1, tensor))
                return described._replace(slot=len(self.capture.checksums) - 1)
            return described._replace(slot=self._store(checksum_on_device(tensor)))

    def add(self, event: ProbeEvent) -> None:
        """Log an event now or, during a capture, at each replay."""
        if graph := self.capture:
            graph.events += 1
            self.is_complete &= graph.events <= MAX_PROBED_EVENTS
            graph.defer(partial(self._add_replayed, graph, event._replace(call=0)))
        else:
            self._append(event._replace(step=self.current_step()), 0)

    def begin_capture(self, defer: Defer, stands_for_caller: Site) -> ProbedGraph:
        """Make the probes part of the capture that has just begun."""
        self._graph_count += 1
        self.capture = ProbedGraph(self._graph_count, defer, stands_for_caller)
        return self.capture

    def end_capture(self) -> ProbedGraph:
        """Gather the graph's checksums, as the last work of its capture."""
        graph, self.capture = self.capture, None
        assert graph is not None
        checksums, graph.checksums = graph.checksums, []
        with self.own_work():
            gather = partial(torch.cat, checksums)
            graph.slots = self._in_graph(gather, len(checksums)) if checksums else None
        return graph

    def replayed(self, graph: ProbedGraph, describe: Callable[[], ProbeEvent]) -> None:
        """Note a replay. Call this before the actions that its capture has deferred."""
        self._replay_count += 1
        graph.first_slot = None
        if self.is_on:
            graph.latest_replay = describe()
            self._add_replayed(graph, graph.latest_replay)

    def events(self, modules: Mapping[str, str], tensors: Mapping[int, str]) -> list[ProbeEvent]:
        """Wait for the device, and return the events with their checksums and final names.

        `modules` maps the keys of modules to their names, and `tensors` maps addresses to names.
        """
        with self.own_work():
            devices = {checksums.device for checksums in self._checksums}
            for device in (device for device in devices if device.type == "cuda"):
                torch.cuda.synchronize(device)
            gathered = [checksums.to(self._checksums[0].device) for checksums in self._checksums]
            values = torch._C.TensorBase.tolist(torch.cat(gathered)) if gathered else []

        def resolved(operands: tuple[Operand, ...], first: int) -> tuple[Operand, ...]:
            return tuple(
                operand._replace(
                    checksum=operand.checksum
                    if operand.slot is None
                    else values[first + operand.slot],
                    slot=None,
                    name=tensors.get(operand.memory.start, ""),
                )
                for operand in operands
            )

        return [
            event._replace(
                module=modules.get(event.module, ""),
                inputs=resolved(event.inputs, first),
                outputs=resolved(event.outputs, first),
            )
            for event, first in self._entries
        ]

    def _in_graph(self, function: Callable[..., Tensor], length: int, *tensors: Tensor) -> Tensor:
        """Make a function part of the graph. An emulated graph takes it whole, which is faster."""
        return observe(function, length, *tensors) if self.emulated else function(*tensors)

    def _add_replayed(self, graph: ProbedGraph, event: ProbeEvent) -> None:
        if not self.is_on:
            return
        replay = graph.latest_replay or event
        has_no_own_line = graph.stands_for_caller and event.site[:1] == graph.stands_for_caller[:1]
        if graph.first_slot is None:
            with self.own_work():
                graph.first_slot = 0 if graph.slots is None else self._store(graph.slots.clone())
        replayed = event._replace(
            module=event.module or replay.module,
            site=(*replay.site[:1], *event.site[1:]) if has_no_own_line else event.site,
            step=self.current_step(),
            graph=graph.number,
            replay=self._replay_count,
        )
        self._append(replayed, graph.first_slot)

    def _append(self, event: ProbeEvent, first_slot: int) -> None:
        self._entries.append((event, first_slot))
        self.is_complete &= len(self._entries) <= MAX_PROBED_EVENTS

    def _store(self, checksums: Tensor) -> int:
        """Keep some checksums until the end, and return the position of the first."""
        self._checksums.append(checksums)
        self._slot_count += len(checksums)
        return self._slot_count - len(checksums)


def is_plain(kind: type) -> bool:
    """Return whether tensors of this class leave their operations to torch."""
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__  # type: ignore[attr-defined]


def _memory_of(tensor: Tensor) -> range:
    """Return a tensor's addresses, or an empty range if its values cannot simply be read."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_dense or not is_plain(type(tensor)) or _functorch.is_functorch_wrapped_tensor(tensor):
        return range(0)
    try:
        storage = tensor.untyped_storage()
        base, size = storage.data_ptr(), storage.nbytes()
    except RuntimeError:  # It is an output of a compiled graph that has run again since.
        return range(0)
    if not base or not tensor.numel():
        return range(0)
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    first = int(tensor.storage_offset()) * tensor.itemsize
    end = first + (1 + sum((length - 1) * stride for length, stride in steps)) * tensor.itemsize
    return range(base + first, base + end) if end <= size else range(0)
