"""Progress and closing lines, shared by the commands that run cases."""

from pathlib import Path
from typing import NoReturn

import typer
from rich import progress
from rich.console import Console

from ..report import terminal
from ..report.summary import Summary
from ..results import TROUBLE, CaseResult, RunInfo
from ..sweep.run import Progress


def console() -> Console:
    return Console(highlight=False)


class ProgressBar(Progress):
    def __init__(self) -> None:
        self._troubles = 0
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

    def started(self, info: RunInfo, already_done: int) -> None:
        self._label = f"{info.engine.upper()} engine"
        total = info.planned or None
        self._bar.update(self._task, description=self._label, total=total, completed=already_done)

    def finished(self, result: CaseResult) -> None:
        self._troubles += result.status in TROUBLE
        note = f", {self._troubles} bad" if self._troubles else ""
        self._bar.update(self._task, description=self._label + note, advance=1)


def conclude(summary: Summary, out: Path) -> NoReturn:
    terminal.show(console(), summary)
    say(f"Reports: {out}")
    raise typer.Exit(summary.exit_code)


def say(text: str = "", style: str = "") -> None:
    terminal.say(console(), text, style)
