"""The main loop of a worker process."""

import gc
import io
import pkgutil
import runpy
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import cache
from multiprocessing.connection import Connection
from typing import Any

import torch

from ..core.errors import UsageError
from ..core.reference import Run
from ..core.workload import workload_of
from ..devices.engine import Engine
from ..devices.extension import why_unfit
from ..judge.checking import check
from ..judge.trainer import Assignment, Trainer
from ..record.exceptions import root_cause
from ..record.lines import LineWatch
from .messages import Reply, ScriptEnd, Stepped, WorkerTask


def serve(make_engine: Callable[[], Engine], channel: Connection) -> None:
    """Carry out the controller's tasks until the channel closes."""

    def progress(run: Run, step: int) -> None:
        channel.send(Stepped(run, step))

    gc.disable()  # Before TE 2.7, a collection during capture could free a graph and break it.
    engine = make_engine()
    load: Callable[[str], Trainer[Any]] = cache(lambda path: pkgutil.resolve_name(path)(engine))
    while True:
        task: WorkerTask = channel.recv()
        workload = workload_of(task.case)
        trainer = load(workload.trainer)
        if task.action == "warm up":
            with suppress(Exception):  # A case will meet the same error, and report it.
                trainer.warm_up()
        elif task.action != "check":
            channel.send(Reply(_answer(trainer, task)))
        elif not workload.trains_in_worker and torch.cuda.is_initialized():
            channel.send(Reply(None))  # Runs are forked, and CUDA does not survive a fork.
        else:
            assignment = Assignment(task.source, task.extra, progress)
            wanted = task.extra.watched_lines if workload.trains_in_worker else {}
            with LineWatch(wanted, assignment.lines_run).watching():
                result, poisoned = check(trainer, task.case, assignment)
            channel.send(Reply(result, poisoned, frozenset(assignment.lines_run)))
        gc.collect()
        engine.release_memory()


def _answer(trainer: Trainer[Any], task: WorkerTask) -> object:
    try:
        if task.action == "reproducer":
            return trainer.reproducer(task.case, task.source, task.extra)
        if task.action == "try extension":
            return why_unfit()
        if task.action == "inspect":
            return trainer.inspect(task.case, task.extra)
        if task.action == "run script":
            return _run_script(task.extra)
        return list(map(trainer.fingerprint, task.extra))
    except UsageError as error:
        return error


def _run_script(path: str) -> ScriptEnd:
    """Run a reproducer in this process, where TE is already imported."""
    torch.autograd.set_multithreading_enabled(True)
    status = None
    with redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as end:
            status = end.code
        except Exception as error:
            cause = root_cause(error)
            return ScriptEnd("raised", f"{type(cause).__name__}: {cause}".partition("\n")[0])
    line = status if isinstance(status, str) else printed.getvalue().strip().rpartition("\n")[2]
    return ScriptEnd("found a difference" if status else "passed", line)
