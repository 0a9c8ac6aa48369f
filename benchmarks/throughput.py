"""`make bench`: the harness and a plain loop, one after the other on the 27-case grid."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from gradcheck_harness.core.config import load_plan
from gradcheck_harness.core.results import CaseResult, RunInfo
from gradcheck_harness.core.wording import counted
from gradcheck_harness.devices.machine import usable_cores
from gradcheck_harness.process.pool import Pool
from gradcheck_harness.run import Progress, run_plan


@dataclass
class Timing(Progress):
    """The times at which a run began, finished its imports, gave each verdict and ended."""

    name: str
    began: float = field(default_factory=time.time)
    imported: float = 0.0
    verdicts: list[float] = field(default_factory=list)
    ended: float = 0.0

    def started(self, info: RunInfo, already_done: int) -> None:
        self.imported = time.time()

    def finished(self, result: CaseResult) -> None:
        self.verdicts.append(time.time())

    @property
    def rate(self) -> float:
        """Cases per second, from the first verdict to the last."""
        return (len(self.verdicts) - 1) / (self.verdicts[-1] - self.verdicts[0])

    def row(self) -> str:
        """Return this run's row of the printed table."""
        return (
            f"{self.name:<22}{len(self.verdicts):>6}{self.imported - self.began:>9.1f}"
            f"{self.verdicts[0] - self.imported:>16.1f}{self.rate:>9.2f}"
            f"{self.ended - self.verdicts[-1]:>10.1f}{self.ended - self.began:>8.1f}"
        )


def time_harness(device: str, seeds: int, jobs: int | None) -> tuple[Timing, RunInfo]:
    """Time the harness on the 27-case grid, repeated for `seeds` seeds."""
    timing = Timing("")
    with Pool(device, jobs) as pool, tempfile.TemporaryDirectory() as out:
        planned = load_plan(None, {"seed": list(range(seeds))})
        summary = run_plan(planned, pool, Path(out), progress=timing)
        timing.name, timing.ended = f"harness, {counted(pool.jobs, 'worker')}", time.time()
    if summary.counts["pass"] != len(planned):
        raise SystemExit(f"A time counts only if every case passes. {summary.verdict}")
    return timing, summary.info


def time_plain_loop(engine: str) -> Timing:
    """Time the baseline in a new process."""
    timing = Timing("plain loop")
    command = [sys.executable, "-m", "benchmarks.plain_loop", engine]
    times = json.loads(subprocess.check_output(command).splitlines()[-1])
    timing.imported, timing.verdicts = times["imported"], times["finished"]
    timing.ended = timing.verdicts[-1]
    return timing


def main() -> None:
    """Time the harness and the baselines, and print how their rates compare."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--seeds", type=int, default=32, help="seeds for the harness; the plain loop uses 2"
    )
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()
    harness, info = time_harness(options.device, options.seeds, options.jobs)
    baselines = [time_plain_loop(info.engine)]
    if info.engine == "cpu":
        baselines.append(time_harness(options.device, 2, jobs=1)[0])
    print(f"{info.engine_note} {usable_cores()} cores, torch {info.versions['torch']}.")
    print(f"{'':<22} cases import s first verdict s  cases/s reports s total s")
    for timing in (harness, *baselines):
        print(timing.row())
    for baseline in baselines:
        print(f"Steady rate: {harness.rate / baseline.rate:.2f} times that of: {baseline.name}")


if __name__ == "__main__":
    main()
