"""`python -m benchmarks.megatron`: how quickly Megatron jobs are checked.

`rate` counts the jobs of one rank that are checked in a minute. `answer` times each part of the
answer for the example job with a defect. Neither counts the imports of torch and TE.
"""

import argparse
import io
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path

import typer

from gradcheck_harness.core.config import load_plan, read_flags
from gradcheck_harness.process.pool import Pool
from gradcheck_harness.run import run_plan
from gradcheck_harness.workloads.megatron.cli import megatron

EXAMPLE = Path(__file__).parents[1] / "examples/megatron_job.sh"
DEFECT = "--fp32-residual-connection"
PARTS = {
    "Fitted to": "the plan",
    "The runs first differ": "the verdict and its origin",
    f"Cause: {DEFECT}.": "the guilty flag",
    "Reports:": "the smallest job and the reports",
}
JOB = {"workload": "megatron", "chunks": 1, "microbatches": 4, "layers": 4, "pp_size": 1}


class TimedOutput(io.StringIO):
    """Notes when each part of the answer is first printed."""

    def __init__(self) -> None:
        super().__init__()
        self.began, self.seconds = time.perf_counter(), dict[str, float]()

    def write(self, text: str) -> int:
        for part in (part for words, part in PARTS.items() if words in text):
            self.seconds.setdefault(part, time.perf_counter() - self.began)
        return super().write(text)


def time_answer() -> None:
    """Check the example job with a defect, and print when each part of the answer came."""
    with Pool("auto") as pool:  # Imports torch and TE, which is not timed.
        pool.prepare([item.case for item in load_plan(None, read_flags(JOB))])
    output = TimedOutput()
    with tempfile.TemporaryDirectory() as out, redirect_stdout(output), suppress(typer.Exit):
        megatron([str(EXAMPLE), DEFECT], out=Path(out))
    print(output.getvalue())
    for part in PARTS.values():
        if part not in output.seconds:
            raise SystemExit(f"A time counts only if the answer is whole. It lacks {part}.")
        print(f"{output.seconds[part]:4.0f} s: {part}")


def time_sweep(seeds: int, jobs: int | None) -> None:
    """Time a sweep of small Megatron jobs, and print the rate."""
    planned = load_plan(None, read_flags(JOB | {"seed": f"1-{seeds}"}))
    with Pool("auto", jobs) as pool, tempfile.TemporaryDirectory() as out:
        pool.prepare([item.case for item in planned])  # Imports torch and TE, which is not timed.
        began = time.perf_counter()
        summary = run_plan(planned, pool, Path(out))
        seconds = time.perf_counter() - began
        if summary.counts["pass"] != len(planned):
            raise SystemExit(f"A time counts only if every job passes. {summary.verdict}")
        rate = 60 * len(planned) / seconds
        print(f"{len(planned)} jobs on {pool.jobs} workers: {seconds:.0f} s, {rate:.1f} a minute")


def main() -> None:
    """Run the benchmark that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", nargs="?", choices=("rate", "answer"), default="rate")
    parser.add_argument("--seeds", type=int, default=32, help="the number of jobs for `rate`")
    parser.add_argument("--jobs", type=int, help="the number of workers (default: one per core)")
    options = parser.parse_args()
    if options.benchmark == "answer":
        time_answer()
    else:
        time_sweep(options.seeds, options.jobs)


if __name__ == "__main__":
    main()
