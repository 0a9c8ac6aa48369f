"""An output folder, held by one run at a time."""

import fcntl
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..judge.results import CaseResult, RunInfo
from ..sweep.journal import JOURNAL, Journal
from .files import REPORT_FILES, write_reports, write_run_json
from .summary import Summary

EARLIER = "earlier-run"
LOGS = "script-output"
_LOCK = ".gradcheck.lock"
_EXTRAS = ".gradcheck.files"  # the other files that we wrote, which alone we may replace


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal = Journal(path / JOURNAL)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / _LOCK).open("a")
        except OSError as error:
            raise UsageError(
                f"cannot write to {path}: {error.strerror}. Choose another folder."
            ) from None
        try:
            self._claim()
        except BaseException:
            self.close()
            raise

    def _claim(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"another run is writing to {self.path}. Wait for it, or choose another folder."
            ) from None
        except OSError:
            pass  # some cluster file systems have no locks, and refusing would help nobody
        if not self.journal.exists() and not stored_run(self.path):
            _refuse_to_replace(self.path / name for name in (JOURNAL, *REPORT_FILES))

    def __enter__(self) -> "OutputFolder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._lock.close()

    def start(self, info: RunInfo, resume: bool = False) -> None:
        """Begin a run. Earlier reports step aside until the new ones are whole: in their place,
        a killed run would pass their verdict off as its own."""
        if (self.path / "cases.csv").exists():
            (self.path / EARLIER).mkdir(exist_ok=True)
            for name in (name for name in (*REPORT_FILES, JOURNAL) if (self.path / name).exists()):
                # These two mark the folder as ours, and so are never absent.
                keep = shutil.copyfile if name in ("run.json", JOURNAL) else os.replace
                keep(self.path / name, self.path / EARLIER / name)
        write_run_json(self.path, Summary(info))
        for name in REPORT_FILES:
            if name != "run.json":
                (self.path / name).unlink(missing_ok=True)
        for log in () if resume else (self.path / LOGS).rglob("*.log"):
            if re.fullmatch(r"\d+-(eager|graphed|second-eager)", log.stem):
                log.unlink()
        (self.journal.resume if resume else self.journal.start)(info)

    def logs(self, case: str) -> Path:
        """Return the folder for a command's output. Among several, each is known by its id."""
        readable = re.sub(r"\W+", "-", case.replace("+20", " "))[:80]
        own = f"{readable}-{zlib.crc32(case.encode()):08x}" if case else ""
        return self.path.absolute() / LOGS / own

    def remove_added_files(self) -> None:
        for name in (*self._extras(), _EXTRAS):
            (self.path / name).unlink(missing_ok=True)

    def check_room(self, names: Iterable[str]) -> None:
        ours = self._extras()
        _refuse_to_replace(self.path / name for name in names if name not in ours)

    def add_files(self, files: Mapping[str, bytes]) -> None:
        self.check_room(files)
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
        summary = write_reports(self.path, self.journal.info(), self.journal.results())
        for name in (*REPORT_FILES, JOURNAL):
            (self.path / EARLIER / name).unlink(missing_ok=True)
        with suppress(OSError):
            (self.path / EARLIER).rmdir()
        return summary


def stored_run(folder: Path) -> dict[str, Any]:
    """Return the folder's run.json if it is ours, and else nothing."""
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
