"""Many tensors at one moment, digested where they stand. It can be taken inside a graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .digest import PendingDigests
from .recorder import Key

Keep = Callable[[Key], bool]


@dataclass
class Snapshot:
    keys: list[Key]
    present: list[Key]
    """Those that are not None, in the order of the digests."""
    digests: PendingDigests
    copies: dict[Key, Tensor | None]
    _done: list[torch.cuda.Event] = field(default_factory=list)

    @classmethod
    def take(cls, tensors: Mapping[Key, Tensor | None], keep: Keep, in_graph: bool) -> "Snapshot":
        """Inside a graph it is filled at each replay, and `after_replay` gives what to record."""
        present = {key: tensor for key, tensor in tensors.items() if tensor is not None}
        copy = Tensor.clone if in_graph else _to_host
        copies = {key: t if t is None else copy(t) for key, t in tensors.items() if keep(key)}
        made = cls(list(tensors), list(present), PendingDigests(list(present.values())), copies)
        return made if in_graph else made._marked()

    def after_replay(self, keep: Keep) -> "Snapshot":
        copies = {
            key: t if t is None else _to_host(t) for key, t in self.copies.items() if keep(key)
        }
        return Snapshot(self.keys, self.present, self.digests.copy(), copies)._marked()

    def _marked(self) -> "Snapshot":
        """Its stream may be another than the one that fetches it."""
        self._done = [
            torch.cuda.current_stream(device).record_event() for device in self.digests.gpus
        ]
        return self

    def wait(self) -> None:
        for event in self._done:
            event.synchronize()


def _to_host(tensor: Tensor) -> Tensor:
    """Without a wait, which could hide a race in the script."""
    return tensor.to("cpu", non_blocking=True, copy=True)
