"""Drawing cases for a time, shrinking what fails, and grouping the failures by cause."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from ....core.case import Case, Planned
from ....core.errors import UsageError
from ....core.results import CaseResult
from ....process.confirm import BAD, Outcome
from ....process.pool import Pool
from ....search.shrink import shrink, workarounds
from ..case import StackCase

_FIRST_ROUND, _LARGEST_ROUND = 32, 512
_MOST_DRAWS_PER_CASE = 50
# Shrinking goes on for a few waves after the deadline, because a failure that is left unshrunk
# counts as new even if it is known.
_MOST_LATE_WAVES = 5


def trigger(case: Case) -> dict[str, Any]:
    """Return the settings that a shrunk case needs in order to fail, other than counts and
    sizes."""
    settings = {
        name: getattr(case, name)
        for name, axis in StackCase.axes().items()
        if axis.role in ("feature", "graphing") and getattr(case, name) != axis.simplest
    }
    return settings | (
        {"schedule": case.value("schedule")} if case.value("schedule").startswith("shared") else {}
    )


def features(case: Case) -> set[str]:
    """Return the trigger's axes, except those like `model` that do not switch a feature on."""
    return set(trigger(case)) - {"workload", "graph_source", "model", "bias"}


@dataclass
class Group:
    """Failures that appear to have one cause, represented by one shrunk case and its result."""

    case: Case
    result: CaseResult
    escapes: list[tuple[str, Any]] = field(default_factory=list)
    """Each setting that alone makes the case pass."""
    members: list[CaseResult] = field(default_factory=list)
    shrunk: bool = True
    known: str = ""
    """The reasons of the known defects that it matches."""

    def suspects(self, case: Case) -> bool:
        """Return whether the case has this group's trigger and none of its workarounds."""
        spared = any(getattr(case, name) == value for name, value in self.escapes)
        return self._is_triggered_by(case) and not spared

    def is_like(self, case: Case, result: CaseResult) -> bool:
        """Return whether a failing case has this group's trigger and fails in a compatible way."""
        # One defect can show first in an output in one case, and in a gradient in another. So the
        # failures must be equal only if the trigger has no feature that tells defects apart.
        return self._is_triggered_by(case) and (
            result.failure == self.result.failure
            or (result.status == self.result.status == "fail" and bool(features(self.case)))
        )

    def explains(self, case: Case, result: CaseResult) -> bool:
        """Return whether a failure belongs to this group, so that it need not be shrunk."""
        return self.is_like(case, result) and self.suspects(case)

    def includes(self, other: "Group") -> bool:
        """Return whether `other` shows the same defect, perhaps in a pipeline of another shape."""
        options = [
            (name, value) for name, value in self.escapes if StackCase.axes()[name].role != "shape"
        ]
        spared = any(getattr(other.case, name) == value for name, value in options)
        reshaped = bool(features(self.case)) and self.is_like(other.case, other.result)
        return self.explains(other.case, other.result) or (reshaped and not spared)

    def _is_triggered_by(self, case: Case) -> bool:
        return self.shrunk and all(_has(case, *setting) for setting in trigger(self.case).items())


def _has(case: Case, name: str, needed: object) -> bool:
    value = getattr(case, name)
    if name in ("workload", "graph_source", "model", "dtype", "schedule", "warmups"):
        return bool(value == needed)
    # Any value that turns the feature on counts, such as any recipe. One that passes is an escape.
    return bool(value != StackCase.axes()[name].simplest)


class Hunt:
    """Runs drawn cases in rounds, and sorts the failures of each round into `groups`."""

    def __init__(self, pool: Pool, draws: Iterator[Case], known: Sequence[Planned]) -> None:
        self.groups: list[Group] = []
        self._pool, self._draws, self._known = pool, draws, known
        self._tried: set[Case] = set()
        self._unsorted: list[Outcome] = []

    def run(self, seconds: float) -> Iterator[CaseResult]:
        """Yield each result as it arrives.

        Afterwards, `failures` tells which failures are known.
        """
        deadline, size = time.monotonic() + seconds, _FIRST_ROUND
        while time.monotonic() < deadline and (cases := self._draw(size)):
            for case, result in self._pool.run(self._pool.batches(cases)):
                if result.status in BAD:
                    self._unsorted.append((case, result))
                if result.status != "skipped":
                    yield result
                if time.monotonic() > deadline:
                    break
            # Sort by the order of drawing, so that the groups do not depend on worker timing.
            self._unsorted.sort(key=lambda failure: cases.index(failure[0]))
            self._sort_failures(deadline)
            size = min(2 * size, _LARGEST_ROUND)
        _mark_known(self._pool, self.groups, self._known)

    def failures(self) -> Iterator[CaseResult]:
        """Yield each failure; one that matches a known defect is `xfail`."""
        self._keep_unshrunk()
        for group in self.groups:
            for result in group.members:
                yield (
                    replace(result, status="xfail", expected=group.known) if group.known else result
                )

    def _draw(self, count: int) -> list[Case]:
        """Return untried cases, leaving out those that would only repeat a group's failure."""
        telling = [group for group in self.groups if features(group.case)]
        cases: list[Case] = []
        for case in islice(self._draws, count * _MOST_DRAWS_PER_CASE):
            if case not in self._tried and not any(group.suspects(case) for group in telling):
                self._tried.add(case)
                cases.append(case)
                if len(cases) == count:
                    break
        return cases

    def _sort_failures(self, deadline: float) -> None:
        late_waves = 0
        while True:
            self._unsorted = [outcome for outcome in self._unsorted if not self._join(*outcome)]
            if not self._unsorted or late_waves == _MOST_LATE_WAVES:
                return self._keep_unshrunk()
            # Shrink one failure of each kind at a time, since its group may explain the others.
            # After the deadline, also take as many more as the workers can shrink at once.
            wave = list({r.failure: (c, r) for c, r in self._unsorted[::-1]}.values())
            if time.monotonic() > deadline:
                late_waves += 1
                others = [outcome for outcome in self._unsorted if outcome not in wave]
                wave += others[: self._pool.jobs]
            smallest = shrink(self._pool, wave)
            passing = workarounds(self._pool, [case for case, _ in smallest])
            for outcome, (case, result), escapes in zip(wave, smallest, passing, strict=True):
                self._add(Group(case, result, escapes, [outcome[1]]))
                self._unsorted.remove(outcome)

    def _join(self, case: Case, result: CaseResult) -> bool:
        group = next((group for group in self.groups if group.explains(case, result)), None)
        if group:
            group.members.append(result)
        return group is not None

    def _add(self, new: Group) -> None:
        if wider := next((group for group in self.groups if group.includes(new)), None):
            wider.members += new.members
            return
        for group in [group for group in self.groups if new.includes(group)]:
            new.members += group.members
            self.groups.remove(group)
        self.groups.append(new)

    def _keep_unshrunk(self) -> None:
        self.groups += [
            Group(c, result, [], [result], shrunk=False) for c, result in self._unsorted
        ]
        self._unsorted = []


def _mark_known(pool: Pool, groups: Sequence[Group], listed: Sequence[Planned]) -> None:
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
