"""The progress bar and the final summary, shared by the commands that run cases."""

import time
from pathlib import Path
from typing import NoReturn

import typer
from rich import box, progress
from rich.console import Console
from rich.markup import escape
from rich.table import Table
from rich.text import Text

from ..core.case import Case
from ..core.ids import case_id
from ..core.results import TROUBLE, CaseResult, ExitCode, RunInfo
from ..core.workload import workload_of
from ..process.messages import Stepped
from ..report.folder import LOGS
from ..report.summary import Summary
from ..report.text import LONGEST_COMMAND, failure_message, first_few, printable
from ..run import Progress

_LONG_CASE_STEPS = 50
_SECONDS_BETWEEN_LINES = 10
_TENSORS_PER_FAILURE = 3
_SHOWN_NOTES = 15
_COLOURS = {ExitCode.VERIFIED: "green", ExitCode.FAILED: "red", ExitCode.INCONCLUSIVE: "yellow"}


class ProgressBar(Progress):
    """Shows a run's progress on stderr: a bar for all cases, and the steps of each long case."""

    def __init__(self) -> None:
        self._troubles = 0
        self._long_cases: dict[str, progress.TaskID] = {}
        self._next_line = 0.0
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("Starting", total=None)

    def __enter__(self) -> "ProgressBar":
        self._bar.start()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._bar.update(self._task, visible=error_type is None)
        self._bar.stop()

    def loading(self, file: str) -> None:
        say(f"Loading {file}", console=self._bar.console)

    def started(self, info: RunInfo, already_done: int) -> None:
        self._label = f"{info.engine.upper()} engine"
        total = info.planned or None
        self._bar.update(self._task, description=self._label, total=total, completed=already_done)

    def stepped(self, case: Case, stepped: Stepped) -> None:
        if case.steps < _LONG_CASE_STEPS and workload_of(case).trains_in_worker:
            return
        name = printable(workload_of(case).title(case_id(case), case.settings()))
        if self._bar.console.is_terminal:
            if (key := case_id(case)) not in self._long_cases:
                self._long_cases[key] = self._bar.add_task("", total=case.steps or None)
            label = escape(f"  {name}, {stepped.run.name} run, steps")
            self._bar.reset(self._long_cases[key], description=label, completed=stepped.step)
        elif time.monotonic() >= self._next_line:  # A log cannot be redrawn, so print a line.
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            line = f"{name}: {stepped.run.name} run, step {stepped.step}"
            say(f"{line} of {case.steps}" if case.steps else line, console=self._bar.console)

    def finished(self, result: CaseResult) -> None:
        if result.case in self._long_cases:
            self._bar.remove_task(self._long_cases.pop(result.case))
        self._troubles += result.status in TROUBLE
        note = f", {self._troubles} bad" if self._troubles else ""
        self._bar.update(self._task, description=self._label + note, advance=1)


def show_failures(summary: Summary) -> None:
    """Print the notes on the run, and then its failures."""
    for line in first_few(summary.run_remarks, _SHOWN_NOTES):
        say(line, "dim")
    for result in summary.troubles:
        message = failure_message(result, summary.info, _TENSORS_PER_FAILURE, LONGEST_COMMAND)
        title, _, rest = message.partition("\n")
        say(f"\n{title}", "bold red")
        say(rest)


def conclude(summary: Summary, out: Path, has_shown_failures: bool = False) -> NoReturn:
    """Print the summary and where the reports are, and exit with the run's status.

    The summary is the notes on the run, the failures, the table of verdicts, the notes on cases,
    the headline and the gaps.
    """
    if not has_shown_failures:
        show_failures(summary)
    if summary.troubles:
        say()
    if summary.unshown_troubles:
        say(f"{summary.unshown_troubles} more are in cases.csv and report.html.\n")
    header, *rows = summary.table()
    if rows:
        table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in rows:
            table.add_row(*row[:2], *(Text(cell, _style(cell)) for cell in row[2:]))
        width = sum(max(len(row[i]) for row in (header, *rows)) + 3 for i in range(len(header)))
        table.width = width - 3  # Otherwise rich truncates verdicts in a narrow terminal.
        Console(highlight=False).print(table, crop=False)
        say()
    for line in first_few(summary.case_remarks, _SHOWN_NOTES):
        say(line, "dim")
    for text in filter(None, (summary.condition, summary.incompleteness)):
        say(text, "bold")
    say(summary.info.engine_note)
    say(summary.verdict, f"bold {_COLOURS[summary.exit_code]}")
    if summary.gaps:
        say("\n  ".join(["Not checked:", *first_few(summary.not_checked, _SHOWN_NOTES)]))
    logs = f", with each run's output in {LOGS}" if any((out / LOGS).rglob("*.log")) else ""
    say(f"Reports: {out}{logs}")
    raise typer.Exit(summary.exit_code)


def say(text: str = "", style: str = "", console: Console | None = None) -> None:
    """Print a line without markup or wrapping, so that a command in it can be pasted.

    The line goes to stdout unless another console is given.
    """
    (console or Console(highlight=False)).print(Text(printable(text), style), soft_wrap=True)


def _style(cell: str) -> str:
    word = cell.partition(" ")[0].lower()
    return "bold red" if word in TROUBLE else "green" if word == "pass" else "dim"
