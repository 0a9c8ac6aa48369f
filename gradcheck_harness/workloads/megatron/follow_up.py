"""What `gradcheck megatron` does after a failure: it finds the flags and any known defect."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.failure import Exceptional, Failure, TimeOut
from ...core.interrupts import uninterrupted
from ...process.pool import Pool
from ...report.folder import OutputFolder
from ...report.summary import Summary
from ...search.known_defects import known_defects
from .flag_search import FlagSearch
from .investigation import job_report
from .wording import machines_fault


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
