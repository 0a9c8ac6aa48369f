"""Reducing a failing case while it fails in the same way, and finding what makes it pass."""

from collections.abc import Generator, Sequence
from contextlib import suppress

from ..core.case import Case
from ..core.errors import UsageError
from ..core.results import CaseResult
from ..process.confirm import Outcome
from ..process.pool import Pool
from ..workloads.megatron.flag_search import fewest_flags
from .neighbours import Change, Setting, alternatives, apply, leaps, reductions

_Search = Generator[list[Case], None, None]


def shrink(pool: Pool, failures: Sequence[Outcome]) -> list[Outcome]:
    """Return the smallest form of each failure. They shrink side by side, to fill the workers."""
    known: dict[Case, CaseResult] = dict(failures)
    trails = [[case] for case, _ in failures]
    for trail, (case, result) in zip(trails, failures, strict=True):
        if case.is_job and (fewer := fewest_flags(pool, case, result)) != case:
            trail.append(fewer)
    searches = [_search(trail, known) for trail in trails]
    while requests := [asked for search in searches if (asked := next(search, None)) is not None]:
        untried = [case for asked in requests for case in asked if case not in known]
        known |= pool.results(untried, confirm=False)
    # Trials went unconfirmed, so step back from any that a fresh process does not repeat.
    while True:
        fresh = pool.results([trail[-1] for trail in trails if len(trail) > 1])
        flukes = [t for t in trails if len(t) > 1 and not fresh[t[-1]].fails_like(known[t[0]])]
        if not flukes:
            known |= fresh
            return [(trail[-1], known[trail[-1]]) for trail in trails]
        for trail in flukes:
            trail.pop()


def _search(trail: list[Case], known: dict[Case, CaseResult]) -> _Search:
    """Extend the trail with ever simpler cases. Yields the cases whose results it needs."""
    original = known[trail[0]]
    for change in leaps(trail[-1], min((row.step for row in original.wrong), default=1)):
        if new := apply(trail[-1], change):
            yield [new]
            if known[new].fails_like(original):
                trail.append(new)
                break
    while True:
        case = trail[-1]
        steps = [(change, new) for change in reductions(case) if (new := apply(case, change))]
        yield [new for _, new in steps]
        harmless: Change = {}
        for change, new in steps:
            if known[new].fails_like(original):
                harmless |= {name: value for name, value in change.items() if name not in harmless}
        if not harmless:
            return
        # Changes that are harmless alone are mostly so together: take the longest run that is.
        items = list(harmless.items())
        runs = [apply(case, dict(items[:length])) for length in range(len(items), 0, -1)]
        combined = [new for new in runs if new]
        yield combined[:1]
        if not known[combined[0]].fails_like(original):
            yield combined
        trail.append(next(new for new in combined if known[new].fails_like(original)))


def workarounds(pool: Pool, cases: Sequence[Case]) -> list[list[Setting]]:
    """Return, for each case, every single setting with which it passes."""
    candidates: list[dict[Setting, Case]] = [{} for _ in cases]
    for case, found in zip(cases, candidates, strict=True):
        for name, value in alternatives():
            if new := apply(case, {name: value}):
                with suppress(UsageError):  # TE need not be installed for a release to be checked
                    pool.source(new.graph_source)
                    found[name, value] = new
    results = pool.results((new for found in candidates for new in found.values()), confirm=False)
    return [
        [setting for setting, new in found.items() if results[new].status == "pass"]
        for found in candidates
    ]
