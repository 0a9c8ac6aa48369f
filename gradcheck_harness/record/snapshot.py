"""Snapshots: many tensors digested in place at one moment, even inside a graph."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from .digest import Digest, PendingDigests
from .recorder import Key

Keep = Callable[[Key], bool]


@dataclass
class Snapshot:
    """The pending digests of some tensors, with full copies of those that are to be kept."""

    keys: list[Key]
    present: list[Key | None]
    """The key of each digest, or None for one that is no longer wanted."""
    digests: PendingDigests
    copies: dict[Key, Tensor | None]
    _done: list[torch.cuda.Event] = field(default_factory=list)

    @classmethod
    def take(cls, tensors: Mapping[Key, Tensor | None], keep: Keep, in_graph: bool) -> "Snapshot":
        """Digest the tensors, and copy those that `keep` selects.

        A snapshot taken inside a graph is refilled at each replay. Call `after_replay` to get the
        one to record.
        """
        present = {key: tensor for key, tensor in tensors.items() if tensor is not None}
        copy = Tensor.clone if in_graph else _to_host
        copies = {key: t if t is None else copy(t) for key, t in tensors.items() if keep(key)}
        made = cls(list(tensors), list(present), PendingDigests(list(present.values())), copies)
        return made if in_graph else made._marked()

    def after_replay(self, keep: Keep) -> "Snapshot":
        """Return the values of the latest replay, as a snapshot that later replays leave alone."""
        copies = {
            key: t if t is None else _to_host(t) for key, t in self.copies.items() if keep(key)
        }
        return Snapshot(self.keys, self.present, self.digests.copy(), copies)._marked()

    def only(self, is_wanted: Keep) -> "Snapshot":
        """Return the part of the snapshot whose keys are wanted."""
        return self.renamed(lambda key: key if is_wanted(key) else None)

    def renamed(self, rename: Callable[[Key], Key | None]) -> "Snapshot":
        """Return the same tensors under new keys. A key that `rename` maps to None is dropped."""
        new = {key: renamed for key in self.keys if (renamed := rename(key))}
        copies = {new[key]: tensor for key, tensor in self.copies.items() if key in new}
        present = [key and new.get(key) for key in self.present]
        return Snapshot(list(new.values()), present, self.digests, copies, self._done)

    def fetch(self) -> dict[Key, Digest]:
        """Return the digests. This waits for the snapshot, but not for the script's later work."""
        for event in self._done:
            event.synchronize()
        with ExitStack() as streams:
            for device in self.digests.gpus:
                streams.enter_context(torch.cuda.stream(_stream_for_fetching(device)))
            digests = zip(self.present, self.digests.fetch(), strict=True)
        return {key: digest for key, digest in digests if key}

    def _marked(self) -> "Snapshot":
        """Record an event after the snapshot's work, since another stream fetches the results."""
        self._done = [
            torch.cuda.current_stream(device).record_event() for device in self.digests.gpus
        ]
        return self


@cache
def _stream_for_fetching(device: torch.device) -> torch.cuda.Stream:
    """Return a high-priority stream, which is from another pool than most scripts' streams."""
    return torch.cuda.Stream(device, priority=-1)


def _to_host(tensor: Tensor) -> Tensor:
    """Copy a tensor to the host without waiting, since a wait could hide a race in the script."""
    return tensor.to("cpu", non_blocking=True, copy=True)
