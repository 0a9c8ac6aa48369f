"""`python -m benchmarks.reach [CONFIG]`: the share of graph.py's statements that a config runs."""

import argparse
import time
from collections import Counter
from pathlib import Path

from gradcheck_harness.core.config import load_plan
from gradcheck_harness.process.pool import Pool
from gradcheck_harness.search.changed_lines import WatchedStatements
from gradcheck_harness.sources.files import GRAPH_PY
from gradcheck_harness.sources.statements import statements
from gradcheck_harness.workloads.stack.project import TransformerEngine


def main() -> None:
    """Run a config, and print the statements that it missed and the share that it ran."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", type=Path, default=Path("configs/default.toml"))
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    began, cases = time.perf_counter(), [item.case for item in load_plan(options.config, {})]
    with Pool(options.device) as pool:
        pool.prepare(cases)
        version = TransformerEngine().version(pool, cases[0])
        counted = [s for s in statements(version.running[GRAPH_PY]) if not s.raises]
        watched = WatchedStatements(version, {GRAPH_PY: counted})
        pool.watched_lines = lambda case: watched.wanted() if case.source == version.name else {}
        pool.scheduler.on_lines = lambda _, lines: watched.note(lines)
        results = pool.results(cases).values()
    statuses = Counter(result.status for result in results)
    left = list(watched.unreached(is_removed=False))
    for line in left:
        print(f"{line.number:5} {line.text.strip()}")
    for result in results:
        if result.status not in ("pass", "skipped"):
            print(f"{result.status} {result.case}\n  {result.reason}")
    share = 1 - len(left) / len(counted)
    print(f"{share:.1%} of the {len(counted)} statements of graph.py ran, `raise` aside.")
    print(f"{dict(statuses)} in {time.perf_counter() - began:.0f} s, with tracing")


if __name__ == "__main__":
    main()
