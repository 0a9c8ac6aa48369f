"""Running a failure's controls, and naming it only if they come out as the finding's do."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..core.case import Case
from ..core.errors import UsageError
from ..core.known_defect import Finding
from ..core.results import CaseResult
from ..process.confirm import Outcome
from ..process.pool import Pool
from ..workloads.megatron.findings import OF_JOBS
from ..workloads.stack.findings import OF_SCRIPTS, OF_STACKS
from .neighbours import apply

_Claim = tuple[Case, CaseResult, Finding]


def known_defects(pool: Pool, failures: Iterable[Outcome]) -> dict[Case, str]:
    """Return a sentence for each failure that the evidence shows to be a known one."""
    claims = [
        (case, result, finding)
        for case, result in failures
        if result.failure and result.failure.concerns_graphs
        for finding in ([OF_SCRIPTS] if case.command else OF_JOBS if case.is_job else OF_STACKS)
        if finding.could_be(case, result.failure)
    ]
    claims = _upheld(pool, claims, [_controls(case, finding) for case, _, finding in claims])
    # Only now, since these may have to be fetched.
    claims = _upheld(pool, claims, [_on_releases(pool, *claim) for claim in claims])
    named: dict[Case, dict[str, str]] = {}
    for case, _, finding in claims:
        named.setdefault(case, {}).setdefault(finding.name, finding.sentence)
    return {case: " ".join(sentences.values()) for case, sentences in named.items()}


_Trials = list[tuple[Case | None, CaseResult | None]]
"""Cases, each with the failure that it must repeat, or with None if it must pass."""


def _controls(case: Case, finding: Finding) -> _Trials:
    changes = (change(case) if callable(change) else change for change in finding.controls)
    return [(apply(case, change), None) for change in changes]


def _on_releases(pool: Pool, case: Case, result: CaseResult, finding: Finding) -> _Trials:
    """A new defect in the user's file could have the controls of an old one."""
    if not case.uses_graph_source:
        return []
    source = pool.source(case.graph_source)
    wanted: list[tuple[str, CaseResult | None]] = [(finding.fixed_in, None)] * bool(
        finding.fixed_in
    )
    wanted += [(finding.seen_in, result)] * (source.is_swapped and not source.is_release)
    try:
        return [(replace(case, graph_source=pool.source(name).name), like) for name, like in wanted]
    except UsageError:
        return [(None, None)]


def _upheld(pool: Pool, claims: Sequence[_Claim], trials: Sequence[_Trials]) -> list[_Claim]:
    results = pool.results((case for own in trials for case, _ in own if case), confirm=False)

    def holds(case: Case | None, like: CaseResult | None) -> bool:
        if case is None:
            return False
        if like is None:
            return results[case].status == "pass"
        return results[case].fails_like(like) and (case.is_job or results[case].spoils_like(like))

    return [claim for claim, own in zip(claims, trials, strict=True) if all(holds(*t) for t in own)]
