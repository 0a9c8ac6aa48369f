"""`python -m benchmarks.power`: how many mutants of graph.py the default config catches."""

import argparse
import random
import tempfile
from collections import Counter
from contextlib import closing
from operator import attrgetter
from pathlib import Path

from gradcheck_harness.core.case import Case
from gradcheck_harness.core.config import load_plan
from gradcheck_harness.process.pool import Pool

from .mutation import mutants

RELEASE = "2.21.0"
HARMLESS = Path(__file__).with_name("harmless_mutants.txt")


def harmless() -> dict[str, str]:
    """Return why each listed mutant cannot change a result without FP8."""
    lines = (line for line in HARMLESS.read_text().splitlines() if line and line[0] != "#")
    return {name: why for name, _, why in (line.partition("  # ") for line in lines)}


def first_catch(pool: Pool, cases: list[Case], source: Path) -> Case | None:
    """Return the first case that fails on `source`, or None.

    That case moves to the front of `cases`, since it is the likeliest to catch the next mutant.
    """
    tried = {case.with_source(str(source)): case for case in cases}
    with closing(pool.run(([case] for case in tried), confirm=False)) as outcomes:
        catch = next((tried[case] for case, result in outcomes if result.is_broken), None)
    cases.sort(key=lambda case: case != catch)
    return catch


def main() -> None:
    """Run a random sample of mutants, and print which are caught, harmless or missed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument(
        "--only", nargs="+", default=[], metavar="LINE", help="only the mutants on these lines"
    )
    options = parser.parse_args()
    planned = load_plan(Path("configs/default.toml"), {"graph_source": [RELEASE]})
    cases, excused, tally = (
        sorted((p.case for p in planned), key=attrgetter("cost")),
        harmless(),
        Counter[str](),
    )
    with Pool("cpu", timeout=30) as pool, tempfile.TemporaryDirectory() as folder:
        pool.prepare(cases)
        content = pool.source(RELEASE).content
        (unchanged := Path(folder, "graph.py")).write_bytes(content)
        if first_catch(pool, cases, unchanged):
            raise SystemExit("A catch counts only if the unchanged file passes.")
        chosen = random.Random(options.seed).sample(mutants(content), options.count)
        for number, mutant in enumerate(chosen):
            if options.only and str(mutant.node.lineno) not in options.only:
                continue
            (file := Path(folder, f"graph{number}.py")).write_bytes(mutant.applied(content))
            is_caught = first_catch(pool, cases, file) is not None
            verdict = "caught" if is_caught else "harmless" if mutant.name in excused else "MISSED"
            tally[verdict] += 1
            print(f"{verdict:9}{mutant.name}", flush=True)
    counted = tally["caught"] + tally["MISSED"]
    print(f"Caught {tally['caught']} of the {counted} that can change a result without FP8.")


if __name__ == "__main__":
    main()
