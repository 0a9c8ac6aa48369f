"""Running planned cases: scheduling them, journalling their results and writing the reports."""

import hashlib
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from contextvars import ContextVar
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from .core.case import Case, Planned
from .core.errors import UsageError
from .core.gaps import Gap
from .core.grid import ignored_values
from .core.ids import case_id
from .core.interrupts import uninterrupted
from .core.redaction import redacted, remember_command
from .core.results import TROUBLE, CaseResult, RunInfo
from .core.wording import some_files
from .process import balance
from .process.confirm import Outcome
from .process.messages import Stepped
from .process.pool import Pool
from .report.folder import OutputFolder
from .report.summary import SHOWN_FAILURES, Summary
from .search.known_defects import known_defects
from .sources.files import installed_file
from .sources.releases import NEWEST_TESTED

COMMAND = ContextVar("command", default="")
"""The command that the user typed, for callers whose `sys.argv` does not hold it."""


class Progress:
    """Receives the events of a run. This base class ignores them."""

    def loading(self, file: str) -> None:
        """Called when a file of the user's is being loaded."""

    def started(self, info: RunInfo, already_done: int) -> None:
        """Called before the first case. `already_done` counts the results of a resumed run."""

    def stepped(self, case: Case, stepped: Stepped) -> None:
        """Called when a case's run reaches another step."""

    def finished(self, result: CaseResult) -> None:
        """Called with each case's result."""


def describe_run(pool: Pool, planned: Sequence[Planned], strict: bool, **settings: Any) -> RunInfo:
    """Prepare the pool for the cases, and return the description of the run for its reports."""
    info = pool.prepare([item.case for item in planned])
    remarks = ignored_values(planned)
    if "installed" in info.graph_sources and not installed_file():
        remarks.append(
            f"Transformer Engine is not installed, so `installed` is the graph.py of "
            f"{NEWEST_TESTED}, the newest tested release."
        )
    whole = [name for name in info.graph_sources if pool.source(name).is_whole]
    unused = {name: text for name in info.graph_sources if (text := _unused(pool, name))}
    remarks += [f"The cases run {pool.sources.what_runs(name)}." for name in whole]
    remember_command(_command())
    described = replace(
        info.planning(case_id(item.case) for item in planned),
        settings={"jobs": pool.jobs, **settings},
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        command=_command(),
        folder=str(Path.cwd()),
        unchecked=[text for name, text in unused.items() if name not in whole],
        not_checked=[Gap("changed files", unused[name]) for name in whole if name in unused],
        remarks=remarks,
        strict=strict,
    )
    return redacted(described)  # `--resume` compares it with the journal's redacted copy.


def _command() -> str:
    """Return the command line that started this run."""
    program, *arguments = sys.argv or [""]
    return COMMAND.get() or shlex.join([Path(program).name or "python", *arguments])


def _unused(pool: Pool, source: str) -> str | None:
    """Return the gap for a source's files that differ from the installed TE's, and do not run."""
    if not (files := pool.sources.unused_changes(source)):
        return None
    ran = "Python" if pool.source(source).is_whole else "graph.py"
    return (
        f"Only the {ran} of {source} ran. These files there differ from the installed TE's, and "
        f"were not used: {some_files(files)}. {pool.sources.how_to_run_all(source)}"
    )


def run_plan(
    planned: Sequence[Planned],
    pool: Pool,
    out: Path,
    *,
    shard: tuple[int, int] | None = None,
    resume: bool = False,
    fail_fast: bool = False,
    strict: bool = False,
    progress: Progress | None = None,
    settings: dict[str, Any] | None = None,
    amend: Callable[[RunInfo], RunInfo] = lambda info: info,
    name_defects: bool = True,
) -> Summary:
    """Check the cases and write the reports, which are marked incomplete after an interrupt.

    Naming known defects takes further runs. A caller that shows the verdict first does that itself.
    """
    progress = progress or Progress()
    pool.scheduler.on_step, pool.on_load = progress.stepped, progress.loading
    digest = hashlib.sha256("".join(f"{case_id(item.case)}\n" for item in planned).encode())
    planned = balance.shard(planned, *shard) if shard else planned
    with OutputFolder(out) as folder:
        info = describe_run(pool, planned, strict, fail_fast=fail_fast, **settings or {})
        shards = ["{}/{}".format(*shard)] if shard else []
        info = amend(replace(info, grid=digest.hexdigest()[:16], shards=shards))
        resume = resume and _has_results(folder)
        to_do = {
            item.case: item for item in (_missing(folder, info, planned) if resume else planned)
        }
        failures: list[Outcome] = []
        seen = Counter[bool]()  # Expected failures must not crowd out the others.
        try:
            with uninterrupted():
                folder.start(info, resume)
            pool.logs = lambda case: folder.logs(case_id(case) if len(planned) > 1 else "")
            progress.started(info, len(planned) - len(to_do))
            with closing(pool.run(pool.batches(to_do))) as outcomes:
                for case, bare in outcomes:
                    result = bare.placed(to_do[case])
                    folder.journal.append(result)
                    progress.finished(result)
                    seen[is_expected := result.status == "xfail"] += result.failure is not None
                    if result.failure and seen[is_expected] <= SHOWN_FAILURES:
                        failures.append((case, result))
                    if fail_fast and result.status in TROUBLE:
                        break
            pool.logs, pool.scheduler.on_step = lambda _: None, lambda *_: None
            _name_known_defects(pool, folder, failures if name_defects else [])
        except KeyboardInterrupt:
            pass
        except UsageError:  # The machine failed during the run. Keep the results so far.
            folder.finish()
            raise
        with uninterrupted(discard=True):
            return folder.finish()


def _name_known_defects(pool: Pool, folder: OutputFolder, failures: list[Outcome]) -> None:
    """Run the failures' controls, and add the name of any known defect to the journal's reason."""
    known = {case_id(case): text for case, text in known_defects(pool, failures).items()}

    def named(result: CaseResult) -> CaseResult:
        if result.case not in known:
            return result
        return replace(result, reason=f"{result.reason.rstrip('. ')}. {known[result.case]}")

    if known:
        with uninterrupted():
            folder.journal.rewrite(folder.journal.info(), map(named, folder.journal.results()))


def _has_results(folder: OutputFolder) -> bool:
    if not folder.journal.exists() and (folder.path / "cases.csv").exists():
        raise UsageError(
            f"cannot resume: {folder.journal.path} is gone. Rebuild it with "
            f"`gradcheck report {folder.path} --out {folder.path}`, or run without --resume."
        )
    return folder.journal.exists()


def _missing(folder: OutputFolder, info: RunInfo, planned: Sequence[Planned]) -> list[Planned]:
    """Return the cases that a resumed run has left, or raise if the stored run does not match."""

    def refuse(why: str) -> UsageError:
        return UsageError(
            f"cannot resume the run in {folder.path}: {why}. Run without --resume to start afresh, "
            "or choose another --out."
        )

    if changed := folder.journal.info().differences(info):
        raise refuse(f"it differs in {', '.join(changed)}")
    missing = {case_id(item.case): item for item in planned}
    for result in folder.journal.results():
        item = missing.pop(result.case, None)
        if item is None:
            raise refuse(f"it holds {result.case}, which is not in this grid")
        expected = item.expected.reason if item.expected else ""
        conditional = item.expected and item.expected.capabilities and not result.expected
        if result.expected != expected and not conditional:
            raise refuse(f"the config now expects something else of {result.case}")
    return list(missing.values())
