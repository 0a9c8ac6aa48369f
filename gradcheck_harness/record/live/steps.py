"""The steps of one rank: what is noted with each update, and how a step and the run end."""

from collections.abc import Iterable

from ..recorder import Snapshot
from .graphs import Graphs
from .link import Link
from .messages import Stepping


class Steps:
    """Records one rank's steps. Each workload tells it where its program's steps begin and end."""

    def __init__(self, link: Link, graphs: Graphs) -> None:
        self._link, self._graphs = link, graphs

    def announce(self, number: int) -> None:
        """Tell the worker that the program is alive, and how many steps it has reached."""
        self._link.send(Stepping(number))

    def add(self, snapshots: Iterable[Snapshot]) -> None:
        """Add tensors to the open step."""
        for snapshot in snapshots:
            self._link.recorder.add_snapshot(snapshot)

    def note_update(self) -> None:
        """Credit the graphs that were replayed since the last update to the open step."""
        remarks, step = self._link.remarks, self._link.recorder.step
        replays = self._graphs.new_replays
        self._note_capture()
        if replays and step not in remarks.replaying_steps[-1:]:
            remarks.replaying_steps.append(step)
        remarks.replays += replays
        replays.clear()

    def end(self) -> None:
        """End the open step."""
        self._note_capture()
        self._link.recorder.end_step()

    def finish(self, at_limit: bool) -> None:
        """Send the rest of the steps to the worker, with all that is known of the graphs."""
        self._note_capture()
        self._link.remarks.gaps += self._graphs.uses.gaps()
        for onlooker in self._graphs.onlookers:
            onlooker.finishing()
        self._link.finish(at_limit)

    def _note_capture(self) -> None:
        if self._graphs.any_captured and not self._link.remarks.first_capture:
            self._link.remarks.first_capture = self._link.recorder.step
