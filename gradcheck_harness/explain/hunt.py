"""Drawing cases for a time, shrinking what fails, and grouping the failures by cause."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from ..cases.case import AXES, Case
from ..cases.grid import Planned
from ..results import CaseResult
from ..sweep.balance import batches
from ..sweep.confirm import BAD, Outcome
from ..sweep.pool import Pool
from .neighbours import simplest
from .shrink import same_failure, shrink

_FIRST_ROUND, _LARGEST_ROUND = 32, 256
_MOST_DRAWS_PER_CASE = 50


def trigger(case: Case) -> dict[str, Any]:
    """Return the settings that a shrunk case could not do without, beyond counts and sizes."""
    settings = {
        name: value
        for name, axis in AXES.items()
        if axis.role in ("feature", "graphing")
        and (value := _setting(case, name)) != simplest(name)
    }
    return settings | ({"schedule": "shared"} if case.schedule == "shared" else {})


def _setting(case: Case, name: str) -> Any:
    value = getattr(case, name)
    return "late" if (name, value) == ("delay_wgrad", "literal") else value


def _contains(large: Case, small: Case) -> bool:
    """Return whether one pipeline is at least as big as the other in every direction."""
    return (
        large.chunks >= small.chunks
        and large.microbatches >= small.microbatches
        and max(large.layers) >= max(small.layers)
    )


@dataclass
class Group:
    """Failures that shrink to one trigger."""

    case: Case
    result: CaseResult
    shrunk: bool = True
    known: str = ""
    """The reason of the known defect that it matches."""
    members: int = 0
    variants: list[dict[str, Any]] = field(default_factory=list)
    """Values on the trigger's axes that were seen to shrink to it."""

    def suspects(self, case: Case) -> bool:
        return _contains(case, self.case) and any(
            all(_setting(case, name) == value for name, value in variant.items())
            for variant in self.variants
        )

    def is_form_of(self, case: Case, result: CaseResult) -> bool:
        return same_failure(self.result, result) and trigger(self.case) == trigger(case)


class Hunt:
    def __init__(self, pool: Pool, draws: Iterator[Case], known: Sequence[Planned]) -> None:
        self.groups: list[Group] = []
        self._pool, self._draws = pool, draws
        self._known = {item.case: item.expected.reason for item in known if item.expected}
        self._known_failures: dict[Case, CaseResult] | None = None
        self._known_shrunk: list[tuple[str, Outcome]] = []
        self._tried: set[Case] = set()

    def run(self, seconds: float) -> Iterator[CaseResult]:
        """Yield each result; a failure that matches a known defect is `xfail`."""
        deadline, size = time.monotonic() + seconds, _FIRST_ROUND
        while cases := self._draw(size):
            failures = []
            for case, result in self._pool.run(batches(cases)):
                if result.status in BAD:
                    failures.append((case, result))
                elif result.status != "skipped":
                    yield result
                if time.monotonic() > deadline:
                    break
            failures.sort(key=lambda failure: cases.index(failure[0]))
            for result, group in self._classify(failures, deadline):
                yield (
                    replace(result, status="xfail", expected=group.known) if group.known else result
                )
            if time.monotonic() > deadline:
                return
            size = min(2 * size, _LARGEST_ROUND)

    def _draw(self, count: int) -> list[Case]:
        """Return new cases without the trigger of any group: those would only fail again."""
        cases: list[Case] = []
        for case in islice(self._draws, count * _MOST_DRAWS_PER_CASE):
            if case not in self._tried and not any(
                g.suspects(case) for g in self.groups if g.variants[0]
            ):
                self._tried.add(case)
                cases.append(case)
                if len(cases) == count:
                    break
        return cases

    def _classify(
        self, failures: list[Outcome], deadline: float
    ) -> Iterator[tuple[CaseResult, Group]]:
        while failures:
            strangers = []
            for case, result in failures:
                matches = (
                    g for g in self.groups if same_failure(g.result, result) and g.suspects(case)
                )
                if group := next(matches, None):
                    group.members += 1
                    yield result, group
                else:
                    strangers.append((case, result))
            # One of each cause at a time, since its group may explain the others. Past the
            # deadline that still holds for a new cause, and the rest are listed as they are.
            wave = list({result.cause: (case, result) for case, result in strangers[::-1]}.values())
            if time.monotonic() > deadline:
                wave = [
                    o for o in wave if not any(same_failure(g.result, o[1]) for g in self.groups)
                ]
            if not wave:
                for case, result in strangers:
                    self.groups.append(Group(case, result, shrunk=False, members=1, variants=[{}]))
                    yield result, self.groups[-1]
                return
            for (case, result), smallest in zip(wave, shrink(self._pool, wave), strict=True):
                group = self._group_of(*smallest)
                group.variants.append({name: _setting(case, name) for name in trigger(group.case)})
                group.members += 1
                yield result, group
            failures = [outcome for outcome in strangers if outcome not in wave]

    def _group_of(self, case: Case, result: CaseResult) -> Group:
        for group in self.groups:
            if group.is_form_of(case, result) and _contains(case, group.case):
                return group
            if group.is_form_of(case, result) and _contains(group.case, case):
                group.case, group.result = case, result
                return group
        group = Group(case, result, variants=[trigger(case)])
        group.known = self._known_reason(group)
        self.groups.append(group)
        return group

    def _known_reason(self, group: Group) -> str:
        """Shrink the known defects that fail in the same way, and compare what is left of each."""
        if self._known_failures is None:
            self._known_failures = self._pool.results(self._known, confirm=False)
        alike = [o for o in self._known_failures.items() if same_failure(o[1], group.result)]
        for (case, _), smallest in zip(alike, shrink(self._pool, alike), strict=True):
            del self._known_failures[case]
            self._known_shrunk.append((self._known[case], smallest))
        matches = [
            (not _contains(group.case, smallest[0]), reason)
            for reason, smallest in self._known_shrunk
            if group.is_form_of(*smallest)
        ]
        return min(matches, key=lambda match: match[0])[1] if matches else ""
