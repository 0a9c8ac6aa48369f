"""Shrinking a failing job, and writing it up for upstream."""

from collections.abc import Sequence
from typing import Any

from ...core.case import Case
from ...core.redaction import redact
from ...core.results import CaseResult, RunInfo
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
from .flag_search import FlagSearch
from .plan import launch_script


class MegatronInvestigation(Investigation):
    """Removes a failing job's flags before its axes are shrunk, and writes repro.sh and
    issue.md."""

    file_names = ("repro.sh", "issue.md", SWAPPED_FILE)

    def reduce(self, pool: Pool, case: Any, result: CaseResult) -> Case:
        return FlagSearch(pool, case, result).smallest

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
        search = FlagSearch(pool, original, result, smallest=case)
        ways = search.ways_out()
        summary = search.summary([*ways, *(f"with {as_flag(s)}" for s in workarounds[0])])
        found = f"{search.cause()} {summary}".strip()
        return BugReport(job_report(pool, info, case, result, found), ways_out=ways)


def job_report(
    pool: Pool, info: RunInfo, case: MegatronCase, failure: CaseResult, answer: str
) -> dict[str, bytes]:
    """Return repro.sh and issue.md for a job. `answer` says which of its flags matter."""
    source, script = pool.source_of(case), redact(launch_script(case))
    symptom = "raises" if failure.status == "error" else "gives other numbers than eager training"
    assert failure.failure is not None
    culprit = failure.failure.setting or ("CUDA graphs" if failure.failure.concerns_graphs else "")
    title = f"# Megatron with {culprit} {symptom}" if culprit else f"# Megatron {symptom}"
    blocks = [title, *symptom_blocks(failure), markdown(answer)]
    blocks += ["## To reproduce", fenced(script, "sh"), *environment_blocks(info, source)]
    return as_files({"repro.sh": script, "issue.md": "\n\n".join(blocks) + "\n"}, source)
