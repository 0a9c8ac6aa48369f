"""Running one case over releases or commits. All are run, since a defect can come back."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from ..cases.case import Case
from ..cases.values import RELEASE
from ..errors import UsageError
from ..sources.files import GRAPH_PY, git
from ..sources.releases import prefetch
from ..sweep.pool import Pool

Verdict = Literal["fails", "passes", "cannot run"]


class Span(NamedTuple):
    """Neighbouring versions with one verdict."""

    verdict: Verdict
    first: str
    last: str
    reason: str


def commits(checkout: Path) -> dict[str, str]:
    """Return a label and a graph source for each commit that touches graph.py, oldest first."""
    log = git(
        checkout, "log", "--first-parent", "--reverse", "--format=%h", "--abbrev=10", "--", GRAPH_PY
    )
    if not (hashes := log.decode().split()):
        raise UsageError(
            f"no commit in {checkout} touches {GRAPH_PY}. Give the root of a TE checkout."
        )
    return {commit: f"{checkout}@{commit}" for commit in hashes}


def bisect(pool: Pool, case: Case, versions: dict[str, str]) -> list[Span]:
    """Run the case on each version, given as label and graph source. Equal files run once."""

    def fetch(name: str) -> str | UsageError:
        try:
            return pool.source(name).sha256
        except UsageError as error:
            return error

    unreachable = prefetch([name for name in versions.values() if RELEASE.fullmatch(name)])
    digests = {label: unreachable.get(name) or fetch(name) for label, name in versions.items()}
    cases = {
        digest: replace(case, graph_source=versions[label])
        for label, digest in digests.items()
        if isinstance(digest, str)
    }
    if not cases:
        raise UsageError(str(next(iter(digests.values()))))
    pool.prepare(list(cases.values()))
    results = pool.results(cases.values())

    def judge(label: str) -> Span:
        if not isinstance(digest := digests[label], str):
            return Span("cannot run", label, label, str(digest))
        result = results[cases[digest]]
        verdicts: dict[str, Verdict] = {"pass": "passes", "fail": "fails"}
        return Span(verdicts.get(result.status, "cannot run"), label, label, result.reason)

    groups = [list(run) for _, run in groupby(map(judge, versions), key=lambda span: span.verdict)]
    return [run[-1]._replace(first=run[0].first) for run in groups]


def conclusion(spans: Sequence[Span]) -> str:
    """Return one sentence. It never claims a verdict for a version that could not run."""
    clauses = []
    for index, span in enumerate(spans):
        if span.verdict == "cannot run":
            continue
        if len(spans) == 1:
            clauses.append(f"{span.verdict} on all, from {span.first} to {span.last}")
        elif index == 0:
            clauses.append(f"{span.verdict} up to {span.last}")
        elif index == len(spans) - 1:
            clauses.append(f"{span.verdict} from {span.first}")
        elif span.first == span.last:
            clauses.append(f"{span.verdict} on {span.first}")
        else:
            clauses.append(f"{span.verdict} from {span.first} to {span.last}")
    if not clauses:
        return "No version could run the case."
    sentence = f"The case {' and '.join(clauses)}."
    if spans[-1].verdict == "cannot run":
        sentence += f" The newest, {spans[-1].last}, has no verdict."
    if [span.verdict for span in spans[-2:]] == ["fails", "passes"]:
        sentence += f" The fix came in {spans[-1].first}."
    return sentence
