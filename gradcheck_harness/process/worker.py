"""What a worker process does with its jobs."""

import gc
import io
import pkgutil
import runpy
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from functools import cache
from multiprocessing.connection import Connection

import torch

from ..core.errors import UsageError
from ..core.failure import Run
from ..devices.engine import Engine
from ..judge.checker import Checker
from ..judge.trainer import Workload
from .lines import LineWatch
from .messages import Job, Reply, Stepped
from .ranks import run_ranks


def serve(make_engine: Callable[[], Engine], channel: Connection) -> None:
    def progress(run: Run, step: int) -> None:
        watch.enter(run)
        channel.send(Stepped(run, step))

    engine, watch = make_engine(), LineWatch()
    checker = Checker(run_ranks, progress)
    load: Callable[[str], Workload] = cache(lambda path: pkgutil.resolve_name(path)(engine))
    while True:
        job: Job = channel.recv()
        workload = load(job.workload)
        if job.task == "warm up":
            with suppress(Exception):  # a case will meet the same, and report it
                workload.warm_up()
        elif job.task != "check":
            channel.send(Reply(_answer(workload, job)))
        elif (job.extra or workload.ranks(job.case) > 1) and torch.cuda.is_initialized():
            channel.send(Reply(None))  # ranks and programs are forked, which CUDA does not survive
        else:
            watch.begin(job.source.origin if job.lines else "", job.lines)
            result = checker.check(workload, job.case, job.source, job.extra)
            channel.send(Reply(result, checker.poisoned, watch.end()))
        gc.collect()
        engine.release_memory()


def _answer(workload: Workload, job: Job) -> object:
    try:
        if job.task == "reproducer":
            return workload.reproducer(job.case, job.source, job.extra)
        if job.task == "run script":
            return _run_script(job.extra)
        return list(map(workload.fingerprint, job.extra))
    except UsageError as error:
        return error


def _run_script(path: str) -> tuple[int, str]:
    """Return its exit code and its last line. A process of its own would import TE again."""
    torch.autograd.set_multithreading_enabled(True)
    with redirect_stdout(io.StringIO()) as printed:
        try:
            runpy.run_path(path, run_name="__main__")
        except SystemExit as end:
            if isinstance(end.code, str):
                return 1, end.code
            return end.code or 0, printed.getvalue().strip().rpartition("\n")[2]
        except Exception as error:
            return 1, f"{type(error).__name__}: {error}".partition("\n")[0]
    return 0, ""
