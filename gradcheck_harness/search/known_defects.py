"""Recognising known defects. A failure is given a defect's name only if its controls pass."""

from collections.abc import Iterable, Sequence

from ..core.case import Case
from ..core.results import CaseResult
from ..core.workload import KnownDefect, workload_of
from ..process.confirm import Outcome
from ..process.pool import Pool
from ..sources.releases import NEWEST_TESTED

_Claim = tuple[Case, CaseResult, KnownDefect]


def known_defects(pool: Pool, failures: Iterable[Outcome]) -> dict[Case, str]:
    """Return a sentence for each failure that the evidence shows to be a known one."""
    claims = [
        (case, result, defect)
        for case, result in failures
        if result.failure and result.failure.concerns_graphs
        for defect in workload_of(case).known_defects
        if isinstance(result.failure, defect.fails_as) and defect.could_be(case, result.failure)
    ]
    claims = _upheld(pool, claims, [_controls(case, defect) for case, _, defect in claims])
    # Releases may have to be downloaded, so only the claims that are left are tried on them.
    claims = _upheld(pool, claims, [_on_releases(pool, *claim) for claim in claims])
    named: dict[Case, dict[str, str]] = {}
    for case, _, defect in claims:
        named.setdefault(case, {}).setdefault(defect.name, defect.sentence)
    return {case: " ".join(sentences.values()) for case, sentences in named.items()}


_Trials = list[tuple[Case | None, CaseResult | None]]
"""Cases, each with the failure that it must repeat, or with None if it must pass. A case of None
stands for a trial that cannot be run, which refutes the claim."""


def _controls(case: Case, defect: KnownDefect) -> _Trials:
    changes = (change(case) if callable(change) else change for change in defect.controls)
    return [(case.changed(change), None) for change in changes]


def _on_releases(pool: Pool, case: Case, result: CaseResult, defect: KnownDefect) -> _Trials:
    """Return the trials that run the case on other releases of TE.

    The case must pass on the release that fixed the defect. A user's own TE must also fail as an
    affected release does, because a new defect there could pass the old one's controls.
    """
    if not case.source:
        return []
    source = pool.source(case.source)
    wanted: list[tuple[str, CaseResult | None]] = (
        [(defect.fixed_in, None)] if defect.fixed_in else []
    )
    if source.is_users:
        wanted.append((defect.seen_in or NEWEST_TESTED, result))
    trials = [(case.with_source(name), like) for name, like in wanted]
    return [(trial if pool.can_run(trial) else None, like) for trial, like in trials]


def _upheld(pool: Pool, claims: Sequence[_Claim], trials: Sequence[_Trials]) -> list[_Claim]:
    results = pool.results((case for own in trials for case, _ in own if case), confirm=False)

    def holds(case: Case | None, like: CaseResult | None) -> bool:
        if case is None:
            return False
        if like is None:
            return results[case].status == "pass"
        workload, both = workload_of(case), (results[case], like)
        return bool(workload.layout_controls(case, *both)) or workload.shows_same_defect(*both)

    return [claim for claim, own in zip(claims, trials, strict=True) if all(holds(*t) for t in own)]
