"""`python -m benchmarks.scaling`: time and peak memory of `gradcheck verify` as a grid grows."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

TINY = "--chunks 1 --microbatches 2 --layers 1 --model mlp --hidden-size 32 --seq-len 8"


def peak_megabytes(pid: int) -> float:
    """Return a process's peak resident memory, or 0 if it has exited."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    return 0


def children(pid: int) -> list[int]:
    """Return the ids of a process's children, or none if it has exited."""
    with suppress(OSError):
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return []


def measure(cases: int, device: str) -> tuple[float, float, float]:
    """Return the seconds, and the peak megabytes of the controller and of the largest worker."""
    controller = worker = 0.0
    with tempfile.TemporaryDirectory() as out:
        flags = [*TINY.split(), "--seed", f"1-{cases}", "--device", device, "--out", out]
        command = [sys.executable, "-m", "gradcheck_harness", "verify", *flags]
        began = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            workers = [pid for server in children(process.pid) for pid in children(server)]
            controller = max(controller, peak_megabytes(process.pid))
            worker = max([worker, *map(peak_megabytes, workers)])
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(
            f"A time counts only if every case passes; the exit was {process.returncode}."
        )
    return time.perf_counter() - began, controller, worker


def main() -> None:
    """Print a row of figures for each size of grid."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cases", type=int, nargs="+", default=[1_000, 10_000])
    options = parser.parse_args()
    print("  cases  seconds  ms/case  controller MB  worker MB")
    for cases in options.cases:
        seconds, controller, worker = measure(cases, options.device)
        each = 1000 * seconds / cases
        print(f"{cases:>7}{seconds:>9.1f}{each:>9.1f}{controller:>15.0f}{worker:>11.0f}")


if __name__ == "__main__":
    main()
