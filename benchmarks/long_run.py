"""`python -m benchmarks.long_run`: a long case's memory, and its time against bare training."""

import argparse
import gc
import multiprocessing
import resource
import time
from dataclasses import replace
from functools import partial

from gradcheck_harness.core.ids import parse_id
from gradcheck_harness.core.launch import Launch
from gradcheck_harness.devices.machine import usable_cores
from gradcheck_harness.devices.startup import load_engine
from gradcheck_harness.sources.files import resolve
from gradcheck_harness.workloads.stack.case import StackCase

SHORT = 30
Figures = tuple[str, float, float, float]  # the outcome, seconds, host and device megabytes


def measure(device: str, case: StackCase, bare: bool) -> Figures:
    """Measure one case, either checked or, with `bare`, only trained.

    Call this in a new process. A one-step run comes first, so that start-up is not timed.
    """
    import torch

    from gradcheck_harness.judge.checking import check
    from gradcheck_harness.judge.trainer import Assignment
    from gradcheck_harness.workloads.stack.trainer import StackTrainer

    from . import plain_loop

    gc.disable()  # as in a worker
    engine = load_engine(device)[0]()
    trainer, source = StackTrainer(engine), resolve(case.graph_source)
    assignment = Assignment(source, Launch({}, (), 0), lambda run, step: None)

    def run(case: StackCase) -> str:
        if not bare:
            return check(trainer, case, assignment)[0].status
        plain_loop.check(case, *plain_loop.library(engine.device.type), keep=False)
        return "trained"

    run(replace(case, steps=1))
    began, outcome = time.perf_counter(), run(case)
    on_device = 0
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        on_device = torch.cuda.max_memory_reserved()
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return outcome, time.perf_counter() - began, on_host / 2**10, on_device / 2**20


def main() -> None:
    """Print the time and memory of a long check, of the same training alone, and of a short
    check."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--case", default="c2-m4-l2")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    long = replace(parse_id(options.case), steps=options.steps)
    runs = {
        f"checked, {long.steps} steps": (long, False),
        f"bare, {long.steps} steps": (long, True),
        f"checked, {SHORT} steps": (replace(long, steps=SHORT), False),
    }
    load_engine(options.device)  # imported once, before the forks
    with multiprocessing.get_context("fork").Pool(
        min(3, usable_cores()), maxtasksperchild=1
    ) as pool:
        checked, bare, short = pool.starmap(partial(measure, options.device), runs.values(), 1)
    print(f"{'':<22}{'outcome':>8}{'seconds':>9}{'host MB':>9}{'device MB':>11}")
    for name, (outcome, seconds, host, device) in zip(runs, (checked, bare, short), strict=True):
        print(f"{name:<22}{outcome:>8}{seconds:>9.1f}{host:>9.0f}{device:>11.0f}")
    growth = max(checked[2] / short[2], checked[3] / (short[3] or 1))
    print(f"Peak memory: {growth:.2f} times that of {SHORT} steps.")
    print(f"Time: {checked[1] / bare[1]:.2f} times the bare training of both stacks.")


if __name__ == "__main__":
    main()
