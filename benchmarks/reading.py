"""`python -m benchmarks.reading`: the time to read a launch script as the script grows."""

import tempfile
import time
from pathlib import Path

from gradcheck_harness.core.errors import UsageError
from gradcheck_harness.workloads.megatron.jobs.read import read_job

LAUNCH = 'torchrun pretrain_gpt.py --num-layers 8 $TEXT "${LIST[@]}"'
LINES = {
    "assignments": "V{n}=$((V{before} + 1))",
    "undecided tests": "[ -f data{n} ] && V{n}=found",
    "appends to a string": 'TEXT="$TEXT --seed {n}"',
    "appends to an array": "LIST+=(--seed {n})",
    "programs": "export V{n}=1; download --part {n}",
    "subshells": "V{n}=$(echo {n})",
    "source": "source part.sh {n}",
}
SIZES = (2000, 4000, 8000)


def measure(folder: Path, line: str, count: int) -> str:
    """Return the seconds to read a script of `count` such lines, and whether it was refused."""
    lines = (line.format(n=n + 1, before=n) for n in range(count))
    (path := folder / "job.sh").write_text("\n".join([*lines, LAUNCH]))
    began, note = time.process_time(), ""
    try:
        read_job(path, {})
    except UsageError:
        note = " refused"
    return f"{time.process_time() - began:.2f}{note}"


def main() -> None:
    """Print a row of times for each kind of line."""
    print(f"{'seconds for lines of':<22}", *(f"{size:>13}" for size in SIZES))
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "part.sh").write_text("PART=$1\n")
        for kind, line in LINES.items():
            print(f"{kind:<22}", *(f"{measure(Path(name), line, size):>13}" for size in SIZES))


if __name__ == "__main__":
    main()
