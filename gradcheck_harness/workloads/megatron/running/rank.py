"""One rank, from its start to its exit."""

import argparse
import os
import pickle
import runpy
import sys
import traceback
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, NoReturn

from ....core.errors import Unsupported
from ....core.patches import always, patch
from ....process.command.inside import announce_secrets, protect_this_process
from ....process.command.started import Caches
from ....record.exceptions import root_cause
from ....record.lines import LineWatch
from ....record.live.link import Link
from ....record.live.messages import Order
from ....sources.files import GraphSource
from ..jobs.graphs import respelled
from ..jobs.job import Flags
from ..jobs.options import Table, using
from ..releases import why_too_old
from . import adaptations
from .entry import Entry, patch_parser
from .hooks import TrainingHooks
from .order_of_sums import add_up_as_with

TASK = "task.pickle"


class RankTask(NamedTuple):
    """What the launcher tells each rank, through a file in the run's folder."""

    order: Order
    flags: Flags
    entry: Entry
    source: GraphSource | None
    shifts_within_steps: bool
    caches: Caches
    left_out: list[str]
    """The neutral flags of the job that this run lacks."""
    watched_lines: Mapping[str, frozenset[int]]


def main(folder: str) -> NoReturn:
    """Run one rank of the job whose task is in this folder, report how it ended, and exit."""
    task: RankTask = pickle.loads(Path(folder, TASK).read_bytes())
    if task.caches is not None:
        protect_this_process(Path(folder), task.caches)
    announce_secrets(Path(folder))
    link = Link(Path(folder), task.order)
    link.become_rank()
    try:
        with LineWatch(task.watched_lines, link.remarks.lines_run).watching():
            _train(task, link, Path(folder))
    except BaseException as error:
        if isinstance(lack := root_cause(error), Unsupported):
            link.lack(str(lack))
        traceback.print_exc()
        link.report(error)
        os._exit(1)
    link.finish(at_limit=False)
    os._exit(0)


def _train(task: RankTask, link: Link, folder: Path) -> None:
    """Run the job's entry script. This returns only if the script ends before the last step."""
    task.entry.enter(folder, task.flags.words())
    patch_parser(partial(_give_flags, task.flags, link))
    patch("short argument errors", always(_raise_argument_error))
    adaptations.adapt(task.flags, task.source, link)
    add_up_as_with(task.left_out)
    TrainingHooks(link, "--fp16" in task.flags, task.shifts_within_steps)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise


def _give_flags(flags: Flags, link: Link, table: Table) -> None:
    """Put the flags on the command line as this Megatron spells them, just before it reads them."""
    if reason := why_too_old(table):
        link.refuse(reason)
    with using(table):
        sys.argv[1:] = respelled(flags).words()


def _raise_argument_error(_: argparse.ArgumentParser, message: str) -> NoReturn:
    """Raise for a bad flag, instead of printing Megatron's usage text of 400 lines."""
    raise argparse.ArgumentError(None, message)
