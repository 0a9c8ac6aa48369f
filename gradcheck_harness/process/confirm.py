"""Deciding which bad results must be reproduced in a fresh process before they are reported."""

from collections import Counter

from ..core.case import Case
from ..core.gaps import Gap
from ..core.results import CaseResult

SAMPLE = 3
"""Once this many equal failures have recurred in fresh processes, later ones are not rerun."""
BAD = ("fail", "unstable", "error")
Outcome = tuple[Case, CaseResult]


class Confirmer:
    """Holds back bad results from reused workers, since an earlier case may have caused them."""

    def __init__(self) -> None:
        self._confirmed: Counter[object] = Counter()
        self._doubted: set[object] = set()
        self._on_trial: dict[Case, tuple[object, CaseResult, bool]] = {}
        self._waiting: dict[object, list[Outcome]] = {}

    def review(
        self, case: Case, result: CaseResult, fresh: bool
    ) -> tuple[list[Outcome], list[Case]]:
        """Return the results that are now final, and the cases to rerun in a fresh process."""
        if case in self._on_trial:
            return self._conclude(case, result)
        if result.status not in BAD or fresh:
            return [(case, result)], []
        return self._triage((result.failure, case.source, case.value("model")), [(case, result)])

    def _conclude(self, case: Case, result: CaseResult) -> tuple[list[Outcome], list[Case]]:
        group, first, passed_once = self._on_trial.pop(case)
        if result.status == first.status:
            self._confirmed[group] += 1
        else:
            self._doubted.add(group)
        if result.status == "pass":
            if not passed_once:  # a race may pass by luck, and a false pass is the worst outcome
                self._on_trial[case] = group, first, True
                return [], [case]
            text = (
                f"{result.case} passed in two fresh processes, but not after other cases, which "
                f"points to leaked state or a race: {first.reason}"
            )
            result = result.with_gaps([Gap("flaky case", text)])
        final, again = self._triage(group, self._waiting.pop(group, []))
        return [(case, result), *final], again

    def _triage(self, group: object, outcomes: list[Outcome]) -> tuple[list[Outcome], list[Case]]:
        if group not in self._doubted and self._confirmed[group] >= SAMPLE:
            return outcomes, []
        again = []
        for case, result in outcomes:
            on_trial = sum(trial[0] == group for trial in self._on_trial.values())
            if group in self._doubted or self._confirmed[group] + on_trial < SAMPLE:
                self._on_trial[case] = group, result, False
                again.append(case)
            else:
                self._waiting.setdefault(group, []).append((case, result))
        return [], again
