"""Shrinking a failing job, and writing it up for upstream."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.case import Case
from ...core.failure import Exceptional, Failure, TimeOut
from ...core.redaction import redact
from ...core.results import CaseResult, RunInfo
from ...process.confirm import Outcome
from ...process.pool import Pool
from ...report.folder import OutputFolder
from ...report.summary import Summary
from ...report.text import fenced, markdown
from ...run import uninterrupted
from ...search.investigation import (
    BugReport,
    Investigation,
    Setting,
    as_files,
    as_flag,
    environment_blocks,
    symptom_blocks,
)
from ...search.known_defects import known_defects
from ...sources.files import SWAPPED_FILE
from .case import MegatronCase
from .flag_search import FlagSearch
from .plan import launch_script
from .wording import machines_fault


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
        found = " ".join(
            filter(
                None,
                [
                    search.cause(),
                    search.summary([*ways, *(f"with {as_flag(s)}" for s in workarounds[0])]),
                ],
            )
        )
        return BugReport(job_report(pool, info, case, result, found), ways_out=ways)


def follow_up(
    pool: Pool, case: Any, out: Path, search: bool, say: Callable[[str], None]
) -> Summary | None:
    """Look into the failed job whose reports are in `out`, and add what is found to them.

    Each finding is passed to `say` as soon as it is known. Return the new summary, if any.
    """
    with OutputFolder(out) as folder:
        info, [result] = folder.journal.info(), folder.journal.results()
        failure = result.failure
        if not failure or not (failure.concerns_graphs or _may_be_due_to_flags(failure)):
            return None
        findings: list[str] = []

        def note(text: str) -> None:
            if text:
                findings.append(text)
                say(f"  {text}")

        flags = (
            FlagSearch(pool, case, result) if search and not isinstance(failure, TimeOut) else None
        )
        if flags:
            say("\nLooking for the flags that cause it. Ctrl-C skips this.")
        files: dict[str, bytes] = {}
        with suppress(KeyboardInterrupt):  # What has been found until then is kept.
            note(flags.cause() if flags else "")
            note(known_defects(pool, [(case, result)]).get(case, ""))
            if flags:
                ways = flags.ways_out()
                smallest, shown = flags.confirmed()
                note(f"{flags.summary(ways)} That job is in repro.sh.")
                files = job_report(pool, info, smallest, shown, " ".join(findings))
        with uninterrupted(discard=True):
            folder.add_files(files)
            reason = " ".join([f"{result.reason.rstrip('. ')}.", *findings])
            return folder.record(info, [replace(result, reason=reason)])


def _may_be_due_to_flags(failure: Failure) -> bool:
    return isinstance(failure, Exceptional) and not machines_fault(failure)


def job_report(
    pool: Pool, info: RunInfo, case: MegatronCase, failure: CaseResult, answer: str
) -> dict[str, bytes]:
    """Return repro.sh and issue.md for a job. `answer` says which of its flags matter."""
    source, script = pool.sources.get(case.graph_source), redact(launch_script(case))
    symptom = "raises" if failure.status == "error" else "gives other numbers than eager training"
    assert failure.failure is not None
    culprit = failure.failure.setting or ("CUDA graphs" if failure.failure.concerns_graphs else "")
    title = f"# Megatron with {culprit} {symptom}" if culprit else f"# Megatron {symptom}"
    blocks = [title, *symptom_blocks(failure), markdown(answer)]
    blocks += ["## To reproduce", fenced(script, "sh"), *environment_blocks(info, source)]
    return as_files({"repro.sh": script, "issue.md": "\n\n".join(blocks) + "\n"}, source)
