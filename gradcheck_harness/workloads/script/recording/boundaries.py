"""Grouping a process's updates into steps, each with the state and the values that belong to it.

A step ends when a parameter is about to be updated again, so optimizers that take turns share one
step. The state is sampled at that moment, since both runs reach it, whatever their graphs hold.
"""

from collections.abc import Iterable
from functools import partial

from ....core.limits import MAX_STEPS, WARM_UP_STEPS
from ....core.results import AT_END
from ....record.live.graphs import Graphs
from ....record.live.link import Link
from ....record.live.steps import Steps
from ....record.live.tensors import Named
from ....record.recorder import Key, Snapshot
from . import repeatable
from .reads import Reads
from .samples import Sample, Sampler
from .state import TrainingState

_SET_BY_UPDATES = ("parameter", "copy")
"""The roles of the tensors that belong to the step that is ending, since only updates change them.
"""
_SET_BY_FORWARDS = ("buffer", "loose", "replaced")
"""The roles of the tensors that belong to the new step, whose forward pass has already run."""


class StepBoundaries:
    """Decides which updates belong to one step, and adds the state to each step."""

    def __init__(
        self, link: Link, graphs: Graphs, sampler: Sampler, state: TrainingState, reads: Reads
    ) -> None:
        self._link, self._graphs, self._sampler = link, graphs, sampler
        self._state, self._reads, self._steps = state, reads, Steps(link, graphs)
        self.reset()

    def reset(self) -> None:
        """Start with no open step, as a forked child must."""
        self.updated: set[str] = set()
        """The parameters that the open step has updated."""
        self._to_skip = self._link.order.undone_steps
        self._buffers: list[Snapshot] = []
        self._early_reads: list[Snapshot] = []

    @property
    def upcoming(self) -> int:
        """The step that a forward or backward pass most likely belongs to, if it runs now."""
        return self._link.recorder.step + bool(self.updated) - self._to_skip

    @property
    def wants_start(self) -> bool:
        """Whether the weights must also be recorded before the update.

        Those values show whether two runs start alike, whether a warm-up was undone, and how large
        an update is.
        """
        last = WARM_UP_STEPS if self._link.order.two_commands else 1
        return self._link.order.request.has_tolerance or self._link.recorder.step <= last

    def sample_state(self, at_once: bool = False) -> Sample:
        """Sample the state for `open`. Outside a capture, it is read on use, unless `at_once`."""
        last_step = self._link.order.request.last_step
        if self._graphs.current:
            return self._sampler.lasting(partial(self._state.read, last_step < MAX_STEPS))

        def take() -> Sample:
            is_last = self._link.recorder.step >= last_step
            return self._sampler.passing(self._state.read(with_trained=is_last))

        return take() if at_once else lambda: take()()

    def open(self, named: Named, state: Sample) -> None:
        """Announce an update of these weights. End the open step if it has updated any of them."""
        if self._link.finished:
            return
        if not self._link.is_rank:
            self._link.become_rank()
        if not self.updated or not self.updated.isdisjoint(named):
            self._begin_step(state())
        self.updated |= set(named)

    def resample(self, state: Sample) -> None:
        """Replace the open step's buffers with later ones."""
        self._buffers = _with_roles(state(), _SET_BY_FORWARDS)

    def record(self, named: Named, snapshots: Iterable[Snapshot]) -> None:
        """Add an update, with its gradients and weights, to the open step."""
        recorder, remarks, graphs = self._link.recorder, self._link.remarks, self._graphs
        if self._to_skip or self._link.finished:
            return
        self._steps.add(snapshots)
        self._steps.note_update()
        remarks.random_states[recorder.step - 1 :] = [repeatable.random_state_digest()]
        graphs.uses.note_trained(named.values())
        for onlooker in graphs.onlookers:
            onlooker.optimized(named)

    def finish(self) -> None:
        """End the last step and the recording, after the script has ended by itself."""
        if self.updated and not self._to_skip:
            state = self._sampler.passing(self._state.read(with_trained=True, at_end=True))()
            self._end_step([*_at_end(state), *self._reads.take_rest()])
        self._finish(at_limit=False)

    def _begin_step(self, state: list[Snapshot]) -> None:
        recorder, last_step = self._link.recorder, self._link.order.request.last_step
        if self.updated:
            self.updated.clear()
            rest = [*_with_roles(state, _SET_BY_UPDATES), self._reads.take(early=False)]
            if self._to_skip:
                self._to_skip -= 1
            elif recorder.step < last_step:
                self._end_step(rest)
            else:
                self._end_step([*rest, *_at_end(_with_roles(state, (*_SET_BY_FORWARDS, "final")))])
        if recorder.step > last_step:
            self._finish(at_limit=True)
            raise SystemExit(0)
        self._steps.announce(recorder.step)
        self._buffers = _with_roles(state, _SET_BY_FORWARDS)
        self._early_reads = [self._reads.take(early=True)]

    def _end_step(self, rest: list[Snapshot]) -> None:
        """End the open step. Its state is added last, so that failures name gradients first."""
        self._steps.add([*self._buffers, *self._early_reads, *rest])
        self._steps.end()

    def _finish(self, at_limit: bool) -> None:
        remarks = self._link.remarks
        remarks.random_states.append(repeatable.random_state_digest())
        remarks.unproved_graphs += self._graphs.uses.unproved()
        remarks.any_graph_trains |= any(use.trains and use.replays for use in self._graphs.uses.all)
        self._steps.finish(at_limit)


def _with_roles(snapshots: list[Snapshot], roles: tuple[str, ...]) -> list[Snapshot]:
    return [snapshot.only(lambda key: key.role in roles) for snapshot in snapshots]


def _at_end(snapshots: list[Snapshot]) -> list[Snapshot]:
    def renamed(key: Key) -> Key:
        return key._replace(name=key.name + AT_END)

    return [snapshot.renamed(renamed) for snapshot in snapshots]
