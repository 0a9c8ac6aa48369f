"""Setting up a process of the script once it has imported torch, and seeing it out."""

import atexit
import os
import pickle
import sys
from pathlib import Path
from typing import NoReturn

from ...devices.engine import StrayWrite
from ...judge.recording import Packed
from . import hangs, messages, repeatable
from .callables import watch_callables
from .graphs import Graphs, Onlooker
from .link import Link
from .mistakes import Mistakes
from .shares import Shares
from .steps import Steps

_SHARED_GPU = "Ranks shared a GPU, and LOCAL_RANK was changed to suit."


def install(folder: str, seed: int, shares_gpu: bool) -> None:
    try:
        order: messages.Order = pickle.loads(Path(folder, messages.ORDER).read_bytes())
    except FileNotFoundError:  # the run is over
        return
    repeatable.make_repeatable(seed, order.strict_kernels)

    if order.request.whole:
        pickle.dumps(Packed({}))  # its imports, during a profile of the script, break the profiler

    link = linked(Path(folder), order)
    link.remarks.notes += [_SHARED_GPU] * shares_gpu
    onlookers: list[Onlooker] = []
    graphs = Graphs(link, onlookers)
    steps = Steps(link, graphs, onlookers)
    if order.request.reseed:
        onlookers.append(repeatable.Reseeder(link, graphs, seed))
    if order.request.question:
        onlookers.append(Shares(link, graphs, steps))
    if order.request.question == "mistakes":
        onlookers.append(Mistakes(link, steps))
    watch_callables(graphs, replace=order.run != "graphed")
    _see_out(link, steps)


def linked(folder: Path, order: messages.Order) -> Link:
    """Return this process's recorder, with graphs emulated if there is no GPU."""
    hangs.answer_when_asked(folder)
    link = Link(folder, order)
    if order.emulated:
        from ...devices.emulation.everywhere import emulate_graphs

        emulate_graphs(lambda: setattr(link.remarks, "stray_write", StrayWrite()))
    return link


def _see_out(link: Link, steps: Steps) -> None:
    exit_at_once, on_fork = os._exit, (link.reset, steps.reset)

    def finish() -> None:
        if link.finished:
            return
        # Set for an exception that ended the script, whichever hook printed it.
        if error := getattr(sys, "last_value", None):
            link.report(error)
        elif link.is_rank:
            try:
                steps.finish()
            except RuntimeError as late:  # a GPU reports a bad access at the next wait
                link.report(late)

    def finish_and_exit(status: int) -> NoReturn:
        """As a process of `multiprocessing` ends."""
        try:
            finish()
        finally:
            exit_at_once(status)

    atexit.register(finish)
    os._exit = finish_and_exit
    for reset in on_fork:
        os.register_at_fork(after_in_child=reset)
