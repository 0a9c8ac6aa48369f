"""Running the same cases on two graph sources, and finding an example of each change."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from ..core.case import Case
from ..core.ids import case_id
from ..core.results import CaseResult, RunInfo
from ..process.balance import batches
from ..process.pool import Pool
from ..report.changes import ChangedLine, Comparison, Example, Pair, is_broken
from ..sources.statements import changed, changes_fp8, statements
from ..sources.surroundings import changes_between
from .known_defects import known_defects
from .shrink import shrink

_SHRUNK = 3


def difference(
    pool: Pool,
    cases: Sequence[Case],
    base: str,
    head: str,
    info: RunInfo,
    on_result: Callable[[CaseResult], None],
) -> Comparison:
    """Run every case on `base` and on `head`. After Ctrl-C, return the cases that have finished."""
    contents = {name: pool.source(name).content for name in (base, head)}
    removed, added = changed(statements(contents[base]), statements(contents[head]))
    for name, own in (base, removed), (head, added):
        pool.unreached[name] = [statement for statement in own if not statement.runs_at_import]
    results: dict[Case, CaseResult] = {}
    both = dict.fromkeys(case.with_source(name) for case in cases for name in (base, head))
    # Both versions of a case go into one batch, so that they share one eager run.
    with suppress(KeyboardInterrupt), closing(pool.run(batches(both))) as outcomes:
        for case, result in outcomes:
            results[case] = result
            on_result(result)
    unreached = [
        ChangedLine(left.lines[0], text[left.lines[0] - 1], left.raises, is_removed=name != head)
        for name in dict.fromkeys((head, base))
        for text in [[line.decode(errors="replace") for line in contents[name].splitlines()]]
        for left in pool.unreached.pop(name)
    ]
    twins = ((case, case.with_source(base), case.with_source(head)) for case in cases)
    pairs = [Pair(c, results[b], results[h]) for c, b, h in twins if b in results and h in results]
    return Comparison(
        base,
        head,
        info,
        pairs,
        changed_statements=len(removed) + len(added),
        unreached=unreached,
        other_files=changes_between(base, head, Path.cwd()),
        concerns_fp8=changes_fp8(contents[base], contents[head]),
    )


def examples(found: Comparison, pool: Pool | None = None) -> dict[str, list[Example]]:
    """Group the failures by change and cause, and return the simplest case of each group.

    Given a pool, also shrink the new failures and name those that are known defects.
    """
    groups: dict[tuple[str, object], list[tuple[Case, CaseResult]]] = {}
    for pair in sorted(found.pairs, key=lambda pair: (len(case_id(pair.case)), pair.case.cost)):
        source, result = (
            (found.base, pair.base) if pair.change == "fixed" else (found.head, pair.head)
        )
        if pair.change != "same" and is_broken(result):
            alike = groups.setdefault((pair.change, result.failure), [])
            alike.append((pair.case.with_source(source), result))
    keys = sorted(groups, key=lambda key: -len(groups[key]))
    chosen, known = {key: groups[key][0] for key in keys}, {}
    if pool:
        new = [key for key in keys if key[0] == "new"][:_SHRUNK]
        smallest = shrink(pool, [chosen[key] for key in new])
        before = pool.results(case.with_source(found.base) for case, _ in smallest)
        for key, outcome in zip(new, smallest, strict=True):
            # A shrunk case that also fails on BASE shows an old defect, and not the new one.
            if before[outcome[0].with_source(found.base)].status == "pass":
                chosen[key] = outcome
        known = known_defects(pool, chosen.values())
    by_change: dict[str, list[Example]] = {}
    for key, (case, result) in chosen.items():
        example = Example(case, result, len(groups[key]), known.get(case, ""))
        by_change.setdefault(key[0], []).append(example)
    return by_change
