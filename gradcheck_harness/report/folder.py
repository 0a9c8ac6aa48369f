"""The output folder of a run: locking it, and replacing only the files that gradcheck wrote."""

import fcntl
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from ..core.errors import UsageError
from ..core.reference import GRAPHED
from ..core.results import CaseResult, RunInfo
from ..core.workload import all_workloads
from .files import REPORT_FILES, write_reports, write_run_json
from .journal import JOURNAL, Journal
from .summary import Summary

EARLIER = "earlier-run"
LOGS = "script-output"
_LOCK = ".gradcheck.lock"
_MARKS = ("run.json", JOURNAL)
"""The files that identify a folder's reports as gradcheck's. They are written first and removed
last, so that the folder is still recognised after a kill."""
_MARKS_FIRST = tuple(dict.fromkeys((*_MARKS, *REPORT_FILES)))
_EXTRAS = ".gradcheck.files"  # Lists the other files that gradcheck wrote and may replace.


class OutputFolder(AbstractContextManager["OutputFolder"]):
    """A folder of reports, which is locked against other runs for as long as it is open.

    Opening it raises `UsageError` if the reports would overwrite a file that gradcheck did not
    write. `adding` names the files that the run may write beside the reports.
    """

    def __init__(self, path: Path, adding: Iterable[str] = ()) -> None:
        self.path = path
        self.journal = Journal(path / JOURNAL)
        self._is_cleared = False
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / _LOCK).open("a")
        except OSError as error:
            raise UsageError(
                f"cannot write to {path}: {error.strerror}. Choose another folder."
            ) from None
        try:
            self._claim()
            self._check_room(adding)
        except BaseException:
            self._lock.close()
            raise

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another run is writing to {self.path}. Wait for it, or choose another folder."
            ) from None
        except OSError:
            pass  # Some cluster file systems have no locks. The run goes ahead without one.
        if not _holds_reports(self.path / EARLIER):
            _refuse_to_replace(self.path / EARLIER / name for name in (JOURNAL, *REPORT_FILES))
        if not _holds_reports(self.path):
            _refuse_to_replace(self.path / name for name in (JOURNAL, *REPORT_FILES))
            _refuse_to_replace(self._logs())
        if not stored_run(self.path):
            _refuse_to_replace([self.path / "run.json"])
        if not self.journal.exists():
            _refuse_to_replace([self.journal.path])

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def start(self, info: RunInfo, resume: bool = False) -> None:
        """Begin a run, and move any earlier reports to a subfolder until the new ones are written.

        If the earlier reports stayed in place and this run were killed, their verdict would be
        taken for this run's.
        """
        if (self.path / "cases.csv").exists():
            (self.path / EARLIER).mkdir(exist_ok=True)
            for name in (name for name in _MARKS_FIRST if (self.path / name).exists()):
                keep = shutil.copyfile if name in _MARKS else os.replace
                keep(self.path / name, self.path / EARLIER / name)
        write_run_json(self.path, Summary(info))
        for name in REPORT_FILES:
            if name != "run.json":
                (self.path / name).unlink(missing_ok=True)
        for log in () if resume else self._logs():
            log.unlink()
        (self.journal.resume if resume else self.journal.start)(info)
        self._is_cleared = True

    def _logs(self) -> list[Path]:
        logs = (self.path / LOGS).rglob("*.log")
        references = [r for workload in all_workloads() for r in workload.references]
        runs = [GRAPHED, *(run for r in references for run in (r.run, r.repeat))]
        runs += [run for workload in all_workloads() for run in workload.other_runs]
        names = "|".join(re.escape(run.name.replace(" ", "-")) for run in runs)
        return [log for log in logs if re.fullmatch(rf"\d+-({names})", log.stem)]

    def logs(self, case: str) -> Path:
        """Return the folder for a command's output. A case's id gives it a subfolder of its own."""
        readable = re.sub(r"\W+", "-", case.replace("+20", " "))[:80]
        own = f"{readable}-{zlib.crc32(case.encode()):08x}" if case else ""
        return self.path.absolute() / LOGS / own

    def remove_added_files(self) -> None:
        """Remove the files that `add_files` wrote, in this run or an earlier one."""
        for name in (*self._extras(), _EXTRAS):
            (self.path / name).unlink(missing_ok=True)

    def _check_room(self, names: Iterable[str]) -> None:
        """Raise `UsageError` if any of these names is taken by a file that is not gradcheck's."""
        ours = self._extras()
        _refuse_to_replace(self.path / name for name in names if name not in ours)

    def add_files(self, files: Mapping[str, bytes]) -> None:
        """Write files beside the reports, and list them so that a later run may replace them."""
        self._check_room(files)
        with (self.path / _EXTRAS).open("a") as listing:
            listing.writelines(f"{name}\n" for name in files)
        for name, content in files.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).write_bytes(content)

    def _extras(self) -> list[str]:
        listing = self.path / _EXTRAS
        names = listing.read_text().split() if listing.is_file() else []
        return [name for name in names if re.fullmatch(r"(\w[\w-]*/)?\w+\.\w+", name)]

    def record(self, info: RunInfo, results: Iterable[CaseResult]) -> Summary:
        """Write a whole run whose results are already known."""
        self.journal.rewrite(info, results)
        return self.finish()

    def finish(self) -> Summary:
        """Write the reports from the journal, remove the earlier run's, and return the summary."""
        if self._is_cleared:
            self._avoid_overwriting_new_files()
        summary = write_reports(self.path, self.journal.info(), self.journal.results())
        self._is_cleared = False
        for name in reversed(_MARKS_FIRST):
            (self.path / EARLIER / name).unlink(missing_ok=True)
        with suppress(OSError):
            (self.path / EARLIER).rmdir()
        return summary

    def _avoid_overwriting_new_files(self) -> None:
        """Move the reports to a subfolder if the checked script has taken one of their names."""
        ours = ["run.json"] if stored_run(self.path) else []
        taken = [n for n in REPORT_FILES if n not in ours and (self.path / n).exists()]
        if not taken:
            return
        elsewhere = Path(tempfile.mkdtemp(prefix="gradcheck-reports-", dir=self.path))
        for name in (JOURNAL, *ours):
            (self.path / name).replace(elsewhere / name)
        journal = Journal(elsewhere / JOURNAL)
        summary = write_reports(elsewhere, journal.info(), journal.results())
        raise UsageError(
            f"{self.path / taken[0]} was written during the check, and was left alone. The reports "
            f"went to {elsewhere} ({summary.verdict}). Next time, give --out a separate folder."
        )


def _holds_reports(folder: Path) -> bool:
    return Journal(folder / JOURNAL).exists() or bool(stored_run(folder))


def stored_run(folder: Path) -> dict[str, Any]:
    """Return the folder's run.json, or an empty dict if it has none that gradcheck wrote."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        run: dict[str, Any] = json.loads((folder / "run.json").read_bytes())
        if "gradcheck_harness" in run["versions"]:
            return run
    return {}


def _refuse_to_replace(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.exists() and (path.is_dir() or path.stat().st_size):
            raise UsageError(
                f"{path} is not from gradcheck and would be lost. Move it, or use another --out."
            )
