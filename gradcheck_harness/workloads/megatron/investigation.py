"""Finding the flags at fault in a failing job, and writing the job up for upstream."""

from collections.abc import Callable, Sequence
from typing import Any

from ...core.case import Case, Change
from ...core.redaction import redact
from ...core.results import CaseResult, RunInfo
from ...core.workload import fails_alike
from ...process.confirm import Outcome
from ...process.pool import Pool
from ...report.text import fenced, markdown
from ...search.investigation import (
    BugReport,
    Investigation,
    Setting,
    as_files,
    as_flag,
    environment_blocks,
    symptom_blocks,
)
from ...sources.files import SWAPPED_FILE
from .case import MegatronCase
from .jobs import graphs, names
from .plan import launch_script
from .simpler import PARALLELISM, optional_parts, with_impl, without

_INSTALLED = "with --graph-source installed"


class MegatronInvestigation(Investigation):
    """Removes a failing job's flags before its axes are shrunk, and writes repro.sh and
    issue.md."""

    file_names = ("repro.sh", "issue.md", SWAPPED_FILE)

    def reduce(self, pool: Pool, case: Any, result: CaseResult) -> Case:
        return fewest_flags(pool, case, result)

    def report(
        self,
        pool: Pool,
        info: RunInfo,
        original: Any,
        smallest: Outcome,
        workarounds: tuple[Sequence[Setting], Sequence[Setting]],
    ) -> BugReport:
        case, result = smallest
        assert isinstance(case, MegatronCase)
        ways = ways_out(pool, original, case)
        found = answer(case, [*ways, *(f"with {as_flag(s)}" for s in workarounds[0])])
        return BugReport(job_report(pool, info, case, result, found), ways_out=ways)


def fewest_flags(
    pool: Pool,
    case: MegatronCase,
    failure: CaseResult,
    on_left: Callable[[int], None] = lambda _: None,
) -> MegatronCase:
    """Return a case that fails in the same way, and from which no single flag can be removed.

    This is delta debugging: it removes groups of flags, and halves the groups when none can be
    removed. `on_left` is called with the number of flags that are left.
    """
    known: dict[Case, CaseResult] = {}

    def fail_without(choices: Sequence[Sequence[str]]) -> list[MegatronCase | None]:
        tried = [case.changed(without(case, set(parts))) for parts in choices]
        known.update(pool.results((c for c in tried if c and c not in known), confirm=False))
        return [c if c and fails_alike(known[c], failure) else None for c in tried]

    # Remove parallelism first, because with fewer ranks more trials can run at once.
    if case.processes > 1:
        kinds = [name for name in optional_parts(case) if name in PARALLELISM]
        case = fail_without([kinds])[0] or case
    groups = 2
    while parts := list(optional_parts(case)):
        on_left(len(parts))
        groups = min(len(parts), max(groups, pool.jobs // case.processes))
        shares = [
            parts[n * len(parts) // groups : (n + 1) * len(parts) // groups] for n in range(groups)
        ]
        alone = fail_without(shares)
        removable = [share for share, failing in zip(shares, alone, strict=True) if failing]
        if removable:
            # Groups that can each be removed can usually be removed together. If not, remove half
            # of them, or only the first.
            for count in (len(removable), len(removable) // 2 or 1, 1):
                if smaller := fail_without(
                    [[part for share in removable[:count] for part in share]]
                )[0]:
                    case = smaller
                    break
        elif groups == len(parts):
            break
        else:
            groups *= 2
    return case


def ways_out(pool: Pool, case: MegatronCase, smallest: MegatronCase) -> list[str]:
    """Return a phrase, such as "without --fp8-format", for each change that makes `case` pass."""
    own = optional_parts(case)
    changes: dict[str, Change] = {
        f"without {own[name]}": without(case, {name})
        for name in optional_parts(smallest)
        if name in own
    }
    if case.megatron_job:
        others = (impl for impl in graphs.IMPLS if impl != case.impl)
        changes |= {f"with {names.IMPL} {impl}": with_impl(case, impl) for impl in others}
        changes[_INSTALLED] = {"graph_source": "installed"}
    cases = {text: new for text, change in changes.items() if (new := case.changed(change))}
    results = pool.results(cases.values(), confirm=False)
    return [text for text, new in cases.items() if results[new].status == "pass"]


def answer(smallest: MegatronCase, ways: Sequence[str]) -> str:
    """Return the sentences that name the flags at fault, and the changes that make the job pass."""
    flags = " ".join(optional_parts(smallest).values())
    needs = (
        f"The fewest flags that still fail, beside sizes and graphs: {flags}."
        if flags
        else "It still fails with only the flags for sizes and graphs."
    )
    if not ways:
        return f"{needs} No single change that was tried makes the job pass."
    removals = [way.removeprefix("without ") for way in ways if way.startswith("without ")]
    is_sole_cause = len(removals) == 1 and _INSTALLED not in ways
    cause = f"Cause: {removals[0]}. " if is_sole_cause else ""
    return f"{cause}The job passes {', or '.join(ways)}. {needs}"


def job_report(
    pool: Pool, info: RunInfo, case: MegatronCase, failure: CaseResult, answer: str
) -> dict[str, bytes]:
    """Return repro.sh and issue.md for a job. `answer` says which of its flags matter."""
    source, script = pool.sources.get(case.graph_source), redact(launch_script(case))
    symptom = "raises" if failure.status == "error" else "gives other numbers than eager training"
    blocks = [f"# Megatron with CUDA graphs {symptom}", *symptom_blocks(failure), markdown(answer)]
    blocks += ["## To reproduce", fenced(script, "sh"), *environment_blocks(info, source)]
    return as_files({"repro.sh": script, "issue.md": "\n\n".join(blocks) + "\n"}, source)
