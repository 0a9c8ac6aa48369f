"""`python -m benchmarks.megatron`: how many Megatron jobs of one rank are checked in a minute."""

import argparse
import tempfile
import time
from pathlib import Path

from gradcheck_harness.core.config import load_plan, read_flags
from gradcheck_harness.process.pool import Pool
from gradcheck_harness.run import run_plan

JOB = {"workload": "megatron", "chunks": 1, "microbatches": 4, "layers": 4, "pp_size": 1}


def main() -> None:
    """Time a sweep of small Megatron jobs, and print the rate."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=32, help="the number of Megatron jobs")
    parser.add_argument("--jobs", type=int, help="the number of workers (default: one per core)")
    options = parser.parse_args()
    planned = load_plan(None, read_flags(JOB | {"seed": f"1-{options.seeds}"}))
    with Pool("auto", options.jobs) as pool, tempfile.TemporaryDirectory() as out:
        pool.prepare([item.case for item in planned])  # Imports torch and TE, which is not timed.
        began = time.perf_counter()
        summary = run_plan(planned, pool, Path(out))
        seconds = time.perf_counter() - began
        if summary.counts["pass"] != len(planned):
            raise SystemExit(f"A time counts only if every job passes. {summary.verdict}")
        rate = 60 * len(planned) / seconds
        print(f"{len(planned)} jobs on {pool.jobs} workers: {seconds:.0f} s, {rate:.1f} a minute")


if __name__ == "__main__":
    main()
