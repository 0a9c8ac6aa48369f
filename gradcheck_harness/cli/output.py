"""The progress bar and the final summary, shared by the commands that run cases."""

import time
from pathlib import Path
from typing import NoReturn

import typer
from rich import progress
from rich.console import Console
from rich.markup import escape

from ..core.case import Case
from ..core.ids import case_id
from ..core.results import TROUBLE, CaseResult, RunInfo
from ..core.workload import workload_of
from ..process.messages import Stepped
from ..report import terminal
from ..report.folder import LOGS
from ..report.summary import Summary
from ..report.text import printable
from ..run import Progress

_LONG_CASE_STEPS = 50
_SECONDS_BETWEEN_LINES = 10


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
        terminal.say(self._bar.console, f"Loading {file}")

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
            terminal.say(self._bar.console, f"{line} of {case.steps}" if case.steps else line)

    def finished(self, result: CaseResult) -> None:
        if result.case in self._long_cases:
            self._bar.remove_task(self._long_cases.pop(result.case))
        self._troubles += result.status in TROUBLE
        note = f", {self._troubles} bad" if self._troubles else ""
        self._bar.update(self._task, description=self._label + note, advance=1)


def conclude(summary: Summary, out: Path) -> NoReturn:
    """Print the summary and where the reports are, and exit with the run's status."""
    terminal.show(Console(highlight=False), summary)
    logs = f", with each run's output in {LOGS}" if any((out / LOGS).rglob("*.log")) else ""
    say(f"Reports: {out}{logs}")
    raise typer.Exit(summary.exit_code)


def say(text: str = "", style: str = "") -> None:
    """Print a line to stdout, without markup or wrapping."""
    terminal.say(Console(highlight=False), text, style)
