"""What a worker process does with its jobs."""

import gc
import pkgutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection

import torch

from ..devices.engine import Engine
from ..errors import UsageError
from ..judge.checker import Checker
from ..judge.workload import Workload
from .messages import Job, Reply, Stepped
from .ranks import run_ranks


def serve(make_engine: Callable[[], Engine], channel: Connection) -> None:
    engine = make_engine()
    checker = Checker(run_ranks, lambda run, step: channel.send(Stepped(run, step)))
    load: Callable[[str], Workload] = cache(lambda path: pkgutil.resolve_name(path)(engine))
    while True:
        job: Job = channel.recv()
        workload = load(job.workload)
        if job.task == "warm up":
            with suppress(Exception):  # a case will meet the same, and report it
                workload.warm_up()
        elif job.task != "check":
            channel.send(Reply(_answer(workload, job)))
        elif workload.ranks(job.case) > 1 and torch.cuda.is_initialized():
            channel.send(Reply(None))  # ranks are forked, which CUDA does not survive
        else:
            result = checker.check(workload, job.case, job.source)
            channel.send(Reply(result, checker.poisoned))
        gc.collect()
        engine.release_memory()


def _answer(workload: Workload, job: Job) -> object:
    try:
        if job.result:
            return workload.reproducer(job.case, job.source, job.result)
        return workload.fingerprint(job.case)
    except UsageError as error:
        return error
