"""How each graph was used: whether it was replayed, and whether training runs through it."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from torch import Tensor

from ...core.gaps import Gap
from ...core.wording import counted


@dataclass(eq=False)
class Use:
    """What is known of one graph. It outlives the graph, and holds none of its memory."""

    site: str
    """The place of the capture. One run proves all graphs of a site together."""
    must_replay: bool
    """False for a backward graph, which a callable that is only evaluated never needs."""
    replays: int = 0
    trains: bool = False
    """Whether the graph holds an update, or takes part in a backward pass to a trained weight."""
    leaves: set[int] = field(default_factory=set)
    """The ids of the tensors that got gradients in the graph's latest backward pass."""


class Uses:
    """The uses of all graphs of one process."""

    def __init__(self) -> None:
        self.all: list[Use] = []
        self._in_backward: set[Use] | None = None
        self._awaiting_update: set[Use] = set()

    def note_replay(self, use: Use) -> None:
        """Count a replay, and note whether it is part of a backward pass."""
        use.replays += 1
        if self._in_backward is not None and not use.trains:
            self._in_backward.add(use)

    def begin_backward(self, being_captured: Use | None) -> None:
        """Start collecting the graphs that take part in a backward pass."""
        self._in_backward = {being_captured} if being_captured else set()

    def end_backward(self, leaves: Callable[[], list[Tensor]]) -> None:
        """Note which tensors the pass reached. `leaves` is slow, so it is called only if needed."""
        uses, self._in_backward = self._in_backward or set(), None
        for use in uses:
            use.leaves = set(map(id, leaves()))
        self._awaiting_update |= uses

    def note_trained(self, weights: Iterable[Tensor]) -> None:
        """Mark as training each replayed graph whose backward pass reached an updated weight."""
        ids = set(map(id, weights)) if self._awaiting_update else set()
        for use in [use for use in self._awaiting_update if use.replays and use.leaves & ids]:
            use.trains, use.leaves = True, set()
            self._awaiting_update.remove(use)

    def gaps(self) -> list[Gap]:
        """Return a gap for each site with a graph that was never replayed."""
        captured = Counter(use.site for use in self.all if use.must_replay)
        idle = Counter(use.site for use in self.all if use.must_replay and not use.replays)
        texts = (
            f"{count} of the {counted(captured[site], 'graph')} captured at {site} never replayed."
            if count < captured[site]
            else f"The graphs captured at {site} were never replayed."
            for site, count in idle.items()
        )
        return [Gap("idle graph", text) for text in texts]

    def unproved(self) -> list[str]:
        """Return each site whose graphs were replayed, but were not seen to affect training."""
        replayed = [use for use in self.all if use.replays]
        proved = {use.site for use in replayed if use.trains}
        return list(dict.fromkeys(use.site for use in replayed if use.site not in proved))
