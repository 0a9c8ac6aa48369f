"""Reducing a failing case while it fails in the same way, and finding what makes it pass."""

from collections.abc import Iterator, Sequence

from ..core.case import Case, Change
from ..core.results import CaseResult
from ..core.workload import fails_alike
from ..process.confirm import Outcome
from ..process.pool import Pool
from .investigation import Setting, investigation_of


def shrink(pool: Pool, failures: Sequence[Outcome]) -> list[Outcome]:
    """Return the smallest form of each failure. They shrink together, to keep all workers busy."""
    known: dict[Case, CaseResult] = dict(failures)
    trails = [[case] for case, _ in failures]
    for trail, (case, result) in zip(trails, failures, strict=True):
        if (fewer := investigation_of(case).reduce(pool, case, result)) != case:
            trail.append(fewer)
    searches = [_search(trail, known) for trail in trails]
    while requests := [asked for search in searches if (asked := next(search, None)) is not None]:
        untried = [case for asked in requests for case in asked if case not in known]
        known |= pool.results(untried, confirm=False)
    # The search did not confirm its failures. Go back along each trail until a case also fails in a
    # fresh process.
    while True:
        fresh = pool.results([trail[-1] for trail in trails if len(trail) > 1])
        flukes = [t for t in trails if len(t) > 1 and not fails_alike(fresh[t[-1]], known[t[0]])]
        if not flukes:
            known |= fresh
            return [(trail[-1], known[trail[-1]]) for trail in trails]
        for trail in flukes:
            trail.pop()


def reductions(case: Case) -> Iterator[Change]:
    """Yield changes that each make the case strictly simpler, so that shrinking terminates."""
    return ({name: v} for name, axis in case.axes().items() for v in axis.simpler_values(case))


def alternatives(case: Case) -> Iterator[Setting]:
    """Yield the settings to try as workarounds. Fewer steps would only hide a defect."""
    return ((name, value) for name, axis in case.axes().items() for value in axis.workarounds())


def _search(trail: list[Case], known: dict[Case, CaseResult]) -> Iterator[list[Case]]:
    """Extend the trail with ever simpler cases. Yields the cases whose results it needs."""
    original = known[trail[0]]
    for change in trail[-1].leaps(min((row.step for row in original.wrong), default=1)):
        if new := trail[-1].changed(change):
            yield [new]
            if fails_alike(known[new], original):
                trail.append(new)
                break
    while True:
        case = trail[-1]
        steps = [(change, new) for change in reductions(case) if (new := case.changed(change))]
        yield [new for _, new in steps]
        harmless: Change = {}
        for change, new in steps:
            if fails_alike(known[new], original):
                harmless |= {name: value for name, value in change.items() if name not in harmless}
        if not harmless:
            return
        # Changes that each keep the failure usually keep it together. Try them all at once, and
        # otherwise take the longest prefix of them that keeps it.
        items = list(harmless.items())
        runs = [case.changed(dict(items[:length])) for length in range(len(items), 0, -1)]
        combined = [new for new in runs if new]
        yield combined[:1]
        if not fails_alike(known[combined[0]], original):
            yield combined
        trail.append(next(new for new in combined if fails_alike(known[new], original)))


def workarounds(pool: Pool, cases: Sequence[Case]) -> list[list[Setting]]:
    """Return, for each case, every single setting with which it passes."""
    candidates: list[dict[Setting, Case]] = [{} for _ in cases]
    for case, found in zip(cases, candidates, strict=True):
        for name, value in alternatives(case):
            # The source `installed` may be missing when the case itself names another one.
            if (new := case.changed({name: value})) and pool.can_run(new):
                found[name, value] = new
    results = pool.results((new for found in candidates for new in found.values()), confirm=False)
    return [
        [setting for setting, new in found.items() if results[new].status == "pass"]
        for found in candidates
    ]
