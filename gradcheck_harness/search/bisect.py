"""Running one case on a range of releases or commits, to find where its verdict changes."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from ..core.case import Case
from ..core.errors import UnloadablePackage, UsageError, suggest
from ..core.results import CaseResult
from ..core.values import GRAPH_SOURCE, RELEASE
from ..process.pool import Pool
from ..sources.releases import prefetch
from ..sources.trees import git
from .projects import Project

Verdict = Literal["fails", "passes", "cannot run"]
MOST_COMMITS_IN_FULL = 16
_PACKAGES_AT_ONCE = 4


class Span(NamedTuple):
    """Consecutive versions on which the case has the same verdict."""

    verdict: Verdict
    first: str
    last: str
    reason: str


def ends(text: str) -> tuple[str, str]:
    """Split the `A..B` of `--range` into its two ends, either of which may be empty."""
    first, dots, last = text.partition("..")
    if not dots or last.startswith(".") or ".." in last:
        raise UsageError(f"--range {text} is not A..B. Write one such as 2.10..2.19, or v2.10..")
    return first.strip(), last.strip()


def commits(checkout: Path, first: str, last: str, paths: Sequence[str]) -> dict[str, str]:
    """Map the short hash of `first`, and of each later commit to these paths, to its full name."""
    short = "--format=%h", "--abbrev=10"
    span = f"{first}..{last or 'HEAD'}" if first else last or "HEAD"
    options = "--first-parent", "--reverse", *short, "--end-of-options"
    log = git(checkout, "log", *options, span, "--", *paths)
    if not (hashes := log.decode().split()):
        where = f"of {span} " if first or last else ""
        raise UsageError(
            f"no commit {where}in {checkout} touches {paths[0]}. Give the root of a checkout"
            + (", and the older commit first." if where else ".")
        )
    start = git(checkout, "log", "-1", *short, "--end-of-options", first, "--") if first else b""
    return {commit: f"{checkout}@{commit}" for commit in (*start.decode().split(), *hashes)}


def releases_between(names: Sequence[str], first: str, last: str) -> Sequence[str]:
    """Return the releases from `first` to `last` inclusive. An empty end sets no limit."""

    def place(text: str) -> int:
        if (name := GRAPH_SOURCE.read(text, Path())) not in names:
            hint = suggest(text, names)
            raise UsageError(f"--range: {text} is no release. {hint} For commits add --checkout.")
        return names.index(name)

    start, end = place(first) if first else 0, place(last) if last else len(names) - 1
    if start > end:
        raise UsageError(f"--range runs backwards. Write {last}..{first}.")
    return names[start : end + 1]


def bisect(
    pool: Pool,
    project: Project,
    case: Case,
    versions: dict[str, str],
    errors_are_bad: bool,
    halve: bool,
) -> tuple[list[Span], int]:
    """Run the case on the versions. Return the spans, and how many versions were examined.

    Versions whose code is identical share one run. With `halve`, the versions between two that
    have the same verdict are skipped, unless every version so far has had that verdict.
    """
    labels, results = list(versions), dict[str, CaseResult]()
    seen: dict[int, Span] = {}
    unreachable = prefetch([name for name in versions.values() if RELEASE.fullmatch(name)])

    def fetch(name: str) -> str | UsageError:
        try:
            return unreachable.get(name) or project.fingerprint(pool, project.on(case, name))
        except UsageError as error:
            return error

    def verdict(digest: str | UsageError) -> tuple[Verdict, str]:
        if not isinstance(digest, str):
            return "cannot run", str(digest)
        result = results[digest]
        if result.status == "fail" or (errors_are_bad and result.is_broken):
            return "fails", result.reason
        return "passes" if result.status == "pass" else "cannot run", result.reason

    wanted = [0, len(labels) - 1] if halve else list(range(len(labels)))
    while wanted:
        digests = {index: fetch(versions[labels[index]]) for index in wanted}
        cases = {
            digest: project.on(case, versions[labels[index]])
            for index, digest in digests.items()
            if isinstance(digest, str) and digest not in results
        }
        for group in _groups(pool, cases):
            results |= _results(pool, group)
        for index, digest in digests.items():
            kind, reason = verdict(digest)
            seen[index] = Span(kind, labels[index], labels[index], reason)
        all_agree = len({span.verdict for span in seen.values()}) == 1
        wanted = [
            (low + high) // 2
            for low, high in pairwise(sorted(seen))
            if high - low > 1 and (all_agree or seen[low].verdict != seen[high].verdict)
        ]
    if not any(result.case for result in results.values()):
        raise UsageError(seen[0].reason)
    in_order = (seen[index] for index in sorted(seen))
    groups = [list(run) for _, run in groupby(in_order, key=lambda span: span.verdict)]
    return [run[-1]._replace(first=run[0].first) for run in groups], len(seen)


def _groups(pool: Pool, cases: dict[str, Case]) -> Iterator[dict[str, Case]]:
    """Yield the cases in groups that each need only a few imports of a whole package."""
    items = list(cases.items())
    has_packages = any((source := pool.source_of(c)) and source.is_whole for c in cases.values())
    size = _PACKAGES_AT_ONCE if has_packages else max(len(items), 1)
    return (dict(items[start : start + size]) for start in range(0, len(items), size))


def _results(pool: Pool, cases: dict[str, Case]) -> dict[str, CaseResult]:
    """Check the cases. If one of several versions does not load, its case alone is skipped."""
    try:
        pool.prepare(list(cases.values()))
    except UnloadablePackage as error:
        if len(cases) == 1:
            return {key: CaseResult("", "skipped", str(error)) for key in cases}
        return {k: r for key in cases for k, r in _results(pool, {key: cases[key]}).items()}
    found = pool.results(cases.values())
    return {key: found[case] for key, case in cases.items()}


def conclusion(spans: Sequence[Span]) -> str:
    """Summarise the spans in words, claiming no verdict for a version that could not run."""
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
