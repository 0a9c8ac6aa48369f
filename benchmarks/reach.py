"""`python -m benchmarks.reach [CONFIG]`: the share of graph.py's statements that a config runs."""

import argparse
import time
from collections import Counter
from pathlib import Path

from gradcheck_harness.core.config import load_plan
from gradcheck_harness.process.pool import Pool
from gradcheck_harness.sources.statements import statements


def main() -> None:
    """Run a config, and print the statements that it missed and the share that it ran."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", type=Path, default=Path("configs/default.toml"))
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    began, cases = time.perf_counter(), [item.case for item in load_plan(options.config, {})]
    with Pool(options.device) as pool:
        pool.prepare(cases)
        source = pool.source("installed")
        counted = [statement for statement in statements(source.content) if not statement.raises]
        left = pool.unreached["installed"] = [s for s in counted if not s.runs_at_import]
        results = pool.results(cases).values()
    statuses = Counter(result.status for result in results)
    lines = source.content.decode().splitlines()
    for statement in left:
        print(f"{statement.lines[0]:5} {lines[statement.lines[0] - 1].strip()}")
    for result in results:
        if result.status not in ("pass", "skipped"):
            print(f"{result.status} {result.case}\n  {result.reason}")
    share = 1 - len(left) / len(counted)
    print(f"{share:.1%} of the {len(counted)} statements of {source.origin} ran, `raise` aside.")
    print(f"{dict(statuses)} in {time.perf_counter() - began:.0f} s, with tracing")


if __name__ == "__main__":
    main()
