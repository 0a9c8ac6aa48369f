"""Setting a hunt's known defects apart from its new ones."""

from collections.abc import Sequence

from ....core.errors import UsageError
from ....core.expectation import Planned
from ....process.confirm import Outcome
from ....process.pool import Pool
from ....search.shrink import shrink
from .groups import Group, features, trigger


def mark_known(pool: Pool, groups: Sequence[Group], listed: Sequence[Planned]) -> None:
    """Mark each group as known if a listed case has its features and shrinks to its trigger.

    A listed case runs on its own graph source. On the source under test, a new defect could make
    the listed case fail, and would then be taken for the known one.
    """
    candidates = [item for item in listed if any(_could_be(group, item) for group in groups)]
    try:
        pool.prepare([item.case for item in candidates])
    except UsageError:
        return  # The listed cases cannot run without their TE, so every group counts as new.
    results = pool.results((item.case for item in candidates), confirm=False)
    failing = [item for item in candidates if results[item.case].placed(item).status == "xfail"]
    smallest = shrink(pool, [(item.case, results[item.case]) for item in failing])
    for group in groups:
        reasons = [
            item.expected.reason
            for item, outcome in zip(failing, smallest, strict=True)
            if item.expected and _could_be(group, item) and _has_same_trigger(group, outcome)
        ]
        group.known = "; ".join(dict.fromkeys(reasons))


def _could_be(group: Group, item: Planned) -> bool:
    same_source = item.case.source in ("installed", group.case.source)
    return group.shrunk and same_source and features(item.case) == features(group.case)


def _has_same_trigger(group: Group, outcome: Outcome) -> bool:
    case = outcome[0].with_source(str(group.case.source))
    return trigger(case).keys() == trigger(group.case).keys() and group.is_like(case, outcome[1])
