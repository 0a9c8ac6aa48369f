"""One run from plan to reports."""

import hashlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from .cases.case import Case
from .cases.grid import Planned
from .cases.ids import case_id
from .errors import UsageError
from .judge.results import TROUBLE, CaseResult, RunInfo
from .report.folder import OutputFolder
from .report.summary import Summary
from .sweep import balance
from .sweep.messages import Stepped
from .sweep.pool import Pool


class Progress:
    """Told how a run goes. This one says nothing."""

    def started(self, info: RunInfo, already_done: int) -> None: ...

    def stepped(self, case: Case, stepped: Stepped) -> None: ...

    def finished(self, result: CaseResult) -> None: ...


def describe_run(pool: Pool, planned: Sequence[Planned], **settings: Any) -> RunInfo:
    return replace(
        pool.prepare([item.case for item in planned]),
        planned=len(planned),
        settings={"jobs": pool.jobs, **settings},
        started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
    )


def run_plan(
    planned: Sequence[Planned],
    pool: Pool,
    out: Path,
    *,
    shard: tuple[int, int] | None = None,
    resume: bool = False,
    fail_fast: bool = False,
    progress: Progress | None = None,
    settings: dict[str, Any] | None = None,
) -> Summary:
    """Check the cases and write the reports, which are marked incomplete after an interrupt."""
    progress = progress or Progress()
    pool.on_step = progress.stepped
    digest = hashlib.sha256()
    for item in planned:
        digest.update(case_id(item.case).encode() + b"\n")
    planned = balance.shard(planned, *shard) if shard else planned
    with OutputFolder(out) as folder:
        info = describe_run(pool, planned, fail_fast=fail_fast, **settings or {})
        shards = ["{}/{}".format(*shard)] if shard else []
        info = replace(info, grid=digest.hexdigest()[:16], shards=shards)
        resume = resume and _has_results(folder)
        to_do = {
            item.case: item for item in (_missing(folder, info, planned) if resume else planned)
        }
        with suppress(KeyboardInterrupt):
            with uninterrupted():
                folder.start(info, resume)
            progress.started(info, len(planned) - len(to_do))
            with closing(pool.run(balance.batches(to_do))) as outcomes:
                for case, bare in outcomes:
                    result = bare.placed(to_do[case])
                    folder.journal.append(result)
                    progress.finished(result)
                    if fail_fast and result.status in TROUBLE:
                        break
        with uninterrupted(discard=True):
            return folder.finish()


def _has_results(folder: OutputFolder) -> bool:
    if not folder.journal.exists() and (folder.path / "cases.csv").exists():
        raise UsageError(
            f"cannot resume: {folder.journal.path} is gone. Rebuild it with "
            f"`gradcheck report {folder.path} --out {folder.path}`, or run without --resume."
        )
    return folder.journal.exists()


def _missing(folder: OutputFolder, info: RunInfo, planned: Sequence[Planned]) -> list[Planned]:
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
        if result.expected != (item.expected.reason if item.expected else ""):
            raise refuse(f"the config now expects something else of {result.case}")
    return list(missing.values())


@contextmanager
def handling_signals(handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Send Ctrl-C and SIGTERM to the handler, where Python allows that."""
    main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if main else ()
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def uninterrupted(discard: bool = False) -> Iterator[None]:
    """Hold back signals while files are written."""
    held: list[int] = []
    with handling_signals(lambda number, _: held.append(number)):
        yield
    if held and not discard:
        signal.raise_signal(held[0])
