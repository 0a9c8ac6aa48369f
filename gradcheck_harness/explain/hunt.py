"""Drawing cases for a time, shrinking what fails, and grouping the failures by cause."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from ..cases.case import Case
from ..cases.grid import Planned
from ..errors import UsageError
from ..results import CaseResult
from ..sweep.balance import batches
from ..sweep.confirm import BAD, Outcome
from ..sweep.pool import Pool
from .groups import Group, features, trigger
from .shrink import shrink, workarounds

_FIRST_ROUND, _LARGEST_ROUND = 32, 512
_MOST_DRAWS_PER_CASE = 50


class Hunt:
    def __init__(self, pool: Pool, draws: Iterator[Case], known: Sequence[Planned]) -> None:
        self.groups: list[Group] = []
        self._pool, self._draws, self._known = pool, draws, known
        self._tried: set[Case] = set()
        self._unsorted: list[Outcome] = []

    def run(self, seconds: float) -> Iterator[CaseResult]:
        """Yield the passes as they come. `failures` has the rest afterwards."""
        deadline, size = time.monotonic() + seconds, _FIRST_ROUND
        while time.monotonic() < deadline and (cases := self._draw(size)):
            for case, result in self._pool.run(batches(cases)):
                if result.status in BAD:
                    self._unsorted.append((case, result))
                elif result.status != "skipped":
                    yield result
                if time.monotonic() > deadline:
                    break
            # In the order of the draws, so that the groups do not depend on the workers' pace.
            self._unsorted.sort(key=lambda failure: cases.index(failure[0]))
            self._sort_failures(deadline)
            size = min(2 * size, _LARGEST_ROUND)
        self._match_known()

    def failures(self) -> Iterator[CaseResult]:
        """Yield each failure; one that matches a known defect is `xfail`."""
        self._keep_unshrunk()
        for group in self.groups:
            for result in group.members:
                yield (
                    replace(result, status="xfail", expected=group.known) if group.known else result
                )

    def _draw(self, count: int) -> list[Case]:
        """Return new cases that no group suspects: those would only fail again."""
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
        last_wave = False
        while True:
            self._unsorted = [outcome for outcome in self._unsorted if not self._join(*outcome)]
            if not self._unsorted or last_wave:
                return self._keep_unshrunk()
            # One of each symptom at a time, since its group may explain the others. Past the
            # deadline, one last wave takes as many as the workers can shrink side by side.
            wave = list({result.cause: (c, result) for c, result in self._unsorted[::-1]}.values())
            if last_wave := time.monotonic() > deadline:
                wave += [outcome for outcome in self._unsorted if outcome not in wave][
                    : self._pool.jobs
                ]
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

    def _match_known(self) -> None:
        """A group is known if a listed defect has its features and shrinks to its trigger.

        A listed case runs on its own source. Run on the source under test, a new defect could
        make it fail, and so pass itself off as known.
        """
        pairs = [
            (group, item)
            for group in self.groups
            for item in self._known
            if group.shrunk
            and features(item.case) == features(group.case)
            and item.case.graph_source in ("installed", group.case.graph_source)
        ]
        try:
            self._pool.prepare([item.case for _, item in pairs])
        except UsageError:
            return  # without an installed TE nothing can be shown to be known, so all is new
        results = self._pool.results((item.case for _, item in pairs), confirm=False)
        as_listed = {i.case for _, i in pairs if results[i.case].placed(i).status == "xfail"}
        failing = [(case, result) for case, result in results.items() if case in as_listed]
        shrunk = dict(zip(dict(failing), shrink(self._pool, failing), strict=True))
        for group, item in pairs:
            if item.case not in shrunk or item.expected is None:
                continue
            case, result = shrunk[item.case]
            case = replace(case, graph_source=group.case.graph_source)
            same_axes = trigger(case).keys() == trigger(group.case).keys()
            if (
                same_axes
                and group.is_like(case, result)
                and item.expected.reason not in group.known
            ):
                group.known = "; ".join(filter(None, (group.known, item.expected.reason)))
