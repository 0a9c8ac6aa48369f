"""Writing all report files in one pass over the results. Each file is replaced atomically."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from ..core.redaction import redacted
from ..core.results import CaseResult, RunInfo
from . import junit, markdown
from .summary import Summary

REPORT_FILES = ("cases.csv", "gradients.csv", "summary.md", "junit.xml", "report.html", "run.json")


def write_reports(folder: Path, info: RunInfo, results: Iterable[CaseResult]) -> Summary:
    """Write every file of `REPORT_FILES` to the folder, and return the run's summary."""
    from . import html, tables  # Importing pandas here lets a run start half a second sooner.

    summary, page = Summary(info), html.PageData(info)
    with ExitStack() as stack:
        files = {name: stack.enter_context(replacing(folder / name)) for name in REPORT_FILES[:-1]}
        test_cases, page_lines = (
            stack.enter_context(tempfile.TemporaryFile("w+", encoding="utf-8")) for _ in range(2)
        )
        cases = tables.CsvWriter(files["cases.csv"], tables.CASE_COLUMNS)
        gradients = tables.CsvWriter(files["gradients.csv"], tables.GRADIENT_COLUMNS)
        for result in results:
            summary.add(result)
            cases.extend([tables.case_row(result)])
            gradients.extend(tables.gradient_rows(result))
            test_cases.write(junit.case_element(result, info))
            page_lines.write(page.line(result))
        cases.flush()
        gradients.flush()
        test_cases.seek(0)
        page_lines.seek(0)
        files["summary.md"].write(markdown.render(summary))
        junit.write(files["junit.xml"], summary, test_cases)
        page.write(files["report.html"], summary, page_lines)
    write_run_json(folder, summary)  # Last, so that `complete` implies that all files exist.
    return summary


def write_run_json(folder: Path, summary: Summary) -> None:
    """Write run.json, which holds the verdict, the gaps and a description of the run."""
    outcome = {
        "complete": summary.complete,
        "exit_code": summary.exit_code,
        "verdict": summary.verdict,
        "counts": summary.counts,
        "unfinished": list(summary.unfinished),
        "not_checked": list(map(asdict, summary.gaps)),
        "file_protection": summary.file_protection,
        "attempted_writes": summary.attempted_writes,
    }
    with replacing(folder / "run.json") as file:
        file.write(run_json_text(summary.info, outcome))


def run_json_text(info: RunInfo, outcome: dict[str, Any]) -> str:
    """Return the text of a run.json: the run's description without its ids, and its outcome."""
    about = {name: value for name, value in info.to_json().items() if name != "cases"}
    return json.dumps(redacted(about | outcome), indent=2) + "\n"


@contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """Open a temporary file, and rename it to `path` if the block ends without an exception."""
    partial = path.with_name(f".{path.name}.gradcheck-partial")
    try:
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
