"""The journal: one line of JSON for each case, written as soon as the case finishes.

Every report is generated from the journal. A line holds either a `CaseResult`, or a `RunInfo` under
the key `run`. If there are several `run` lines, the last one counts. Secrets are redacted before a
line is written, so no report can contain one.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..core.errors import UsageError
from ..core.redaction import redacted, remember_command
from ..core.results import FORMAT_VERSION, CaseResult, RunInfo
from .files import replacing

JOURNAL = "journal.jsonl"
_HEADER = b'{"run":'
_RESULT = b'{"position":'


def run_info(data: dict[str, Any], origin: Path) -> RunInfo:
    """Decode a stored `RunInfo`, or raise `UsageError` if a later release wrote it."""
    if data["format_version"] > FORMAT_VERSION:
        raise UsageError(
            f"{origin} has format {data['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade gradcheck-harness."
        )
    return RunInfo.from_json(data)


class Journal:
    """Reads and writes one journal file."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def exists(self) -> bool:
        """Return whether the file exists and begins as a journal does."""
        if not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            return file.readline().startswith(_HEADER)

    def start(self, info: RunInfo) -> None:
        """Replace the file with a journal that has no results yet."""
        self.path.write_text(_header(info))

    def rewrite(self, info: RunInfo, results: Iterable[CaseResult]) -> None:
        """Replace the file atomically. `results` may still be reading from the old file."""
        with replacing(self.path) as file:
            file.write(_header(info))
            file.writelines(map(_entry, results))

    def resume(self, info: RunInfo) -> None:
        """Drop a last line that was cut short, and append the new description of the run."""
        with self.path.open("r+b") as file:
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        self._write(_header(info))

    def append(self, result: CaseResult) -> None:
        """Add one result, with its secrets redacted."""
        self._write(_entry(result))

    def _write(self, line: str) -> None:
        with self.path.open("a") as file:
            file.write(line)

    def info(self) -> RunInfo:
        """Return the latest description of the run."""
        headers = [line for _, line in self._lines() if line.startswith(_HEADER)]
        if not headers:
            raise self._damaged("its first line is cut short")
        try:
            return run_info(json.loads(headers[-1])["run"], self.path)
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(repr(error)) from None

    def results(self) -> Iterator[CaseResult]:
        """Yield the results in the order of the grid, with only one in memory at a time."""
        try:
            index = sorted(
                (int(line[len(_RESULT) : line.index(b",")]), offset)
                for offset, line in self._lines()
                if not line.startswith(_HEADER)
            )
            with self.path.open("rb") as file:
                for _, offset in index:
                    file.seek(offset)
                    yield CaseResult.from_json(json.loads(file.readline()))
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(repr(error)) from None

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        offset = 0
        with self.path.open("rb") as file:
            for line in file:
                if line.endswith(b"\n"):  # a kill may cut the last line short
                    yield offset, line
                offset += len(line)

    def _damaged(self, detail: str) -> UsageError:
        return UsageError(
            f"{self.path} is damaged ({detail}). Remove the bad line and --resume, or run again."
        )


def _header(info: RunInfo) -> str:
    remember_command(info.command)  # The report of an earlier release may still hold a secret.
    return _line({"run": redacted(info).to_json()})


def _entry(result: CaseResult) -> str:
    return _line({"position": result.position} | redacted(result).to_json())


def _line(record: dict[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":")) + "\n"
