"""Installing the recorder in a process that has imported torch, and finishing it at exit."""

import atexit
import gc
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from pathlib import Path
from typing import Any, NoReturn

import torch

from ....core.gaps import Gap
from ....core.patches import patch
from ....record.live import messages
from ....record.live.channel import ORDER
from ....record.live.compiler import skipped, watch_for_compiler
from ....record.live.graphs import Graphs
from ....record.live.link import Link
from ....record.live.places import Place, here, is_users
from ....record.live.probing import ProgramProbes
from ....record.live.tensors import Named
from ....record.recording import Packed
from ....record.remarks import Suspicion
from ..rerun.reruns import Reruns
from ..seeds import process_seed
from . import repeatable
from .backwards import Backward, watch_backwards
from .boundaries import StepBoundaries
from .by_hand import UpdatesByHand
from .callables import watch_callables
from .draws import Draws
from .gloo import let_gloo_finish
from .losses import Losses
from .mistakes import Mistakes
from .models import Models
from .names import named_modules
from .optimizers import Optimizers
from .reads import Reads
from .samples import Sampler
from .schedules import Schedules
from .settings import LaterSettings
from .shares import Shares
from .state import TrainingState
from .waits import ReplayWaits

_SHARED_GPU = "Ranks shared a GPU, and LOCAL_RANK was changed to suit."
_inherited: list[object] = []
"""In a forked child, keeps the parent's recorder state alive. Freeing it would call into CUDA."""


def install(folder: Path, shares_gpu: bool) -> None:
    """Put the recorder into this process."""
    try:
        order: messages.Order = pickle.loads((folder / ORDER).read_bytes())
    except FileNotFoundError:  # the run is over
        return
    repeatable.make_repeatable(process_seed(), order.strict_kernels)
    if order.run.is_repeat:
        repeatable.shift_memory_statistics()
    if order.request.whole:
        # The first pickling imports modules, which would break a profiler that the script runs.
        pickle.dumps(Packed({}))
    watch_for_compiler()
    link = Link(folder, order)
    if shares_gpu:
        link.remarks.notes.append(_SHARED_GPU)
    _Agent(link)


class _Agent:
    """Builds the parts of the recorder, connects them, and finishes them when the process ends."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._graphs = graphs = Graphs(link)
        models = Models()
        sampler, state = Sampler(link, graphs, models), TrainingState(link, graphs, models)
        self._reads = Reads(link, graphs)
        self._steps = steps = StepBoundaries(link, graphs, sampler, state, self._reads)
        self._optimizers = optimizers = Optimizers(link, graphs, models, sampler, steps)
        self._by_hand = UpdatesByHand(link, graphs, models, sampler, steps, optimizers)
        state.trained += [lambda: optimizers.namer.known(), self._by_hand.weights]
        state.optimizer_state = optimizers.state_tensors
        self._calls_before_backward: int | None = None
        self._reads.is_before_update = self._is_before_update
        self._losses: Losses | None = None
        if probing := link.order.request.probing:  # First, so that no other watcher sees its work.
            names = partial(named_modules, models, self._trained)
            graphs.onlookers.append(
                ProgramProbes(link, graphs, probing, lambda: steps.upcoming, names)
            )
        graphs.onlookers += [sampler, schedules := Schedules(link, graphs)]
        self._add_onlookers(models, schedules)
        if link.order.reruns_captures:
            graphs.onlookers.append(reruns := Reruns(link, graphs, models))
            state.is_left_out = reruns.is_left_out
        watch_backwards(link, graphs, self._backward_starts)
        watch_callables(link, graphs)
        parts = link, graphs, state, self._reads, steps, optimizers, self._by_hand
        os.register_at_fork(after_in_child=lambda: _start_afresh(parts))
        _at_every_exit(self._finish)

    def _add_onlookers(self, models: Models, schedules: Schedules) -> None:
        link, graphs, request = self._link, self._graphs, self._link.order.request
        if request.reseed:
            graphs.onlookers.append(repeatable.Reseeder(link, graphs))
        if request.question == "draws":
            graphs.onlookers.append(Draws(link, graphs, self._steps))
        elif request.question == "settings":
            built_at = self._optimizers.built_at
            graphs.onlookers.append(LaterSettings(link, graphs, built_at, schedules.scheduler_of))
        elif request.question == "unwritten":
            repeatable.fill_new_memory()
        elif request.question in ("shares", "mistakes"):
            self._losses = Losses(link, graphs, self._steps)
            graphs.onlookers += [Shares(link, graphs, self._steps), self._losses]
        if link.order.run.graphs and not link.order.emulated:
            graphs.onlookers.append(ReplayWaits(link))
        if request.question == "mistakes":
            graphs.onlookers.append(Mistakes(link, graphs, self._steps))
        if link.order.emulated:
            from ....devices.emulation.everywhere import allow_host_draws, bear_witness
            from .freed import FreedTensors

            graphs.onlookers.append(freed := FreedTensors(link, graphs, models))
            bear_witness(freed, freed.used_after_free)
            allow_host_draws(partial(_note_host_draw, link, self._steps))
            _note_who_asks_for_a_gpu(link)

    def _trained(self) -> Named:
        return self._by_hand.weights() | self._optimizers.namer.known()

    def _backward_starts(self, backward: Backward) -> None:
        self._calls_before_backward = self._optimizers.calls
        self._by_hand.backward_starts(backward)
        if self._losses:
            self._losses.backward_starts(backward)

    def _is_before_update(self) -> bool:
        if self._calls_before_backward is None:
            return torch.is_grad_enabled()  # Otherwise it is an evaluation before training.
        is_pending = self._calls_before_backward == self._optimizers.calls
        return is_pending and not self._by_hand.is_active

    def _finish(self) -> None:
        link = self._link
        if link.finished:
            return None
        # Python sets `last_value` if an exception ended the script, whichever hook printed it.
        if error := getattr(sys, "last_value", None):
            return link.report(error)
        try:
            self._by_hand.finish()
            if link.is_rank:
                return self._steps.finish()
        except Exception as late:  # a GPU reports a bad access at the next wait
            return link.report(late)
        return self._report_idleness()

    def _report_idleness(self) -> None:
        """Tell the worker if this process took no step, although it seems to have trained."""
        remarks = self._link.remarks
        remarks.optimizer_unused = (
            self._calls_before_backward is not None and self._optimizers.any_built
        )
        if self._graphs.any_replayed:
            text = (
                f"A process of {Path(sys.argv[0]).name} replayed graphs but took no step, so "
                "nothing that it computed was compared."
            )
            remarks.gaps.append(Gap("unrecorded process", text))
        if remarks.optimizer_unused or remarks.gaps:
            self._link.tell(remarks)


def _start_afresh(parts: Sequence[Any]) -> None:
    """Reset the recorder in a forked child, without freeing the parent's tensors or events."""
    _inherited.extend(dict(vars(part)) for part in parts)
    gc.freeze()
    for part in parts:
        part.reset()


def _at_every_exit(finish: Callable[[], None]) -> None:
    """Call `finish` at a normal exit, and also at `os._exit`, which `multiprocessing` uses."""

    def finish_and_exit(exit_at_once: Callable[[int], NoReturn], status: int) -> None:
        try:
            finish()
        finally:
            exit_at_once(status)

    atexit.register(let_gloo_finish)  # Exit handlers run in reverse order, so this one is last.
    atexit.register(finish)
    patch("immediate exit", lambda real: lambda status: finish_and_exit(real, status))


def _note_host_draw(link: Link, steps: StepBoundaries) -> Callable[[], None]:
    """Return the function that reports an emulated capture's read of what this line draws."""
    place = here()

    def report() -> None:
        text = (
            f"A capture reads the random number that is drawn at {place}. Only a GPU can tell "
            "whether that number is on the host. If it is, every replay repeats it."
        )
        link.remarks.gaps.append(Gap("emulation", text))
        link.remarks.suspicions.append(
            Suspicion("host draw", steps.upcoming, "", str(place), place.source)
        )

    return report


def _note_who_asks_for_a_gpu(link: Link) -> None:
    """Note the user's lines that call `torch.cuda.is_available`.

    A script that turns its graphs off without a GPU cannot be checked on emulated graphs.
    """
    is_available = torch.cuda.is_available

    def ask() -> bool:
        if not torch.compiler.is_compiling():
            place = Place.of(sys._getframe(1))
            if is_users(place.file) and str(place) not in link.remarks.asks_for_gpu:
                link.remarks.asks_for_gpu.append(str(place))
        return is_available()

    patch("GPU queries", lambda real: wraps(real)(skipped(ask)))
