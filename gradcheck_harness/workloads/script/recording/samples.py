"""Taking a snapshot at one point of the script's step, whether or not a graph holds that point."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ....core.gaps import Gap
from ....core.patches import require
from ....devices.engine import POISON
from ....record.live.graphs import Capture, Graphs, Onlooker
from ....record.live.link import Link
from ....record.live.tensors import address, local
from ....record.recorder import PAIRED_ROLES, Key, Snapshot
from .models import Models, own_tensors

Tensors = Mapping[Key, Tensor | None]
Sample = Callable[[], list[Snapshot]]
"""Returns the snapshots of one point. For a point inside a graph, call it after each replay."""


class Sampler(Onlooker):
    """Takes snapshots. During a capture, it makes the digests part of the graph."""

    def __init__(self, link: Link, graphs: Graphs, models: Models) -> None:
        self._link, self._graphs, self._models = link, graphs, models
        self._before_capture: set[int] = set()
        if not link.order.emulated:
            require("storage owners")

    def capturing(self, capture: Capture) -> None:
        if capture.maker == "hand":
            tensors = (t for module in self._models.alive() for _, t in own_tensors(module))
            self._before_capture = set(map(address, tensors))

    def passing(self, tensors: Tensors) -> Sample:
        """Sample tensors whose values matter only at this point, such as gradients."""
        taken = self._take(tensors, in_graph=self._graphs.current is not None)
        if self._graphs.current:
            return lambda: [taken.after_replay(self._link.keeps)]
        return lambda: [taken]

    def with_latecomers(self, read: Callable[[], Tensors]) -> Sample:
        """Sample like `passing`. What is None during a capture is read again before each replay.

        A graph that holds only the update does not keep a parameter from getting a gradient later.
        """
        tensors, capture = read(), self._graphs.current
        taken, absent = self.passing(tensors), [key for key, t in tensors.items() if t is None]
        if not capture or not absent:
            return taken
        late: list[Snapshot] = []

        def before_replay() -> None:
            now = read()
            late[:] = [self._take({key: now[key] for key in absent}, in_graph=False)]

        capture.preparations.append(before_replay)
        return lambda: [*taken(), *late]

    def lasting(self, read: Callable[[], Tensors]) -> Sample:
        """Sample tensors that the script keeps, and may move to other memory after a capture.

        A graph digests the memory that the tensors had at capture. A tensor that has moved since
        then, or that is on the host, cannot be changed by the replay, and is read just before it.
        """
        if not (capture := self._graphs.current):
            return self.passing(read())
        inside = {key: t for key, t in read().items() if t is not None and self._is_on_device(t)}
        captured = self._take(inside, in_graph=True)
        addresses = {key: address(tensor) for key, tensor in inside.items()}
        self._keep_mapped(capture, inside)
        del inside
        unmoved, outside = set[Key](), list[Snapshot]()

        def before_replay() -> None:
            now = {key: tensor for key, tensor in read().items() if tensor is not None}
            unmoved.clear()
            unmoved.update(key for key, t in now.items() if addresses.get(key) == address(t))
            moved = {key: tensor for key, tensor in now.items() if key not in unmoved}
            if not capture.use.replays:  # A tensor that the capture rebound has no values yet.
                moved = {
                    k: t
                    for k, t in moved.items()
                    if k.role not in PAIRED_ROLES or k not in addresses
                }
            outside[:] = [self._take(moved, in_graph=False)]

        capture.preparations.append(before_replay)
        return lambda: [
            captured.after_replay(self._link.keeps).only(unmoved.__contains__),
            *outside,
        ]

    def _is_on_device(self, tensor: Tensor) -> bool:
        if self._link.order.emulated:
            return not getattr(tensor, "is_python_number", False)
        return tensor.is_cuda and tensor.device.index == torch.cuda.current_device()

    def _take(self, tensors: Tensors, in_graph: bool) -> Snapshot:
        plain: dict[Key, Tensor | None] = {}
        with torch._C._DisableFuncTorch(), torch.no_grad(), self._graphs.unseen():
            for key, tensor in tensors.items():
                try:
                    plain[key] = tensor if tensor is None else local(tensor)
                except Exception as error:
                    if key.role not in PAIRED_ROLES:
                        raise
                    self._note_unreadable(tensor, error)
            keep = partial(self._link.keeps, any_step=in_graph)
            return Snapshot.take(plain, keep, in_graph)

    def _note_unreadable(self, tensor: object, error: Exception) -> None:
        text = (
            f"Tensors of the class {type(tensor).__name__} were not compared, since reading one "
            f"raised {type(error).__name__}."
        )
        self._link.remarks.add_gap_once(Gap("unreadable values", text))

    def _keep_mapped(self, capture: Capture, tensors: Mapping[Key, Tensor]) -> None:
        """Keep alive the memory that our digests read, which the script may free before a replay.

        That must not hide the script's own use of freed memory. So a model's tensor is filled with
        NaN as soon as only the recorder holds it. Emulated graphs need none of this.
        """
        if self._link.order.emulated:
            return
        plain = (
            getattr(t, "_local_tensor", t) for k, t in tensors.items() if k.role in PAIRED_ROLES
        )
        held: dict[int, Any] = {
            address(t): t.untyped_storage() if address(t) != id(t) else t for t in plain
        }
        watched = held.keys() & self._before_capture

        def poison_freed() -> None:
            for place in list(watched):
                storage = held[place]
                if (
                    not isinstance(storage, Tensor)
                    and torch._C._storage_Use_Count(storage._cdata) == 1
                ):
                    watched.remove(place)
                    storage.fill_(POISON)

        capture.preparations.append(poison_freed)
