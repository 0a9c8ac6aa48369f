"""The summary of a run, for a terminal or a CI log."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..core.results import TROUBLE, ExitCode
from .summary import Summary
from .text import failure_message, first_few, printable

_TENSORS_PER_FAILURE = 3
_SHOWN_NOTES = 15
_COLOURS = {ExitCode.VERIFIED: "green", ExitCode.FAILED: "red", ExitCode.INCONCLUSIVE: "yellow"}


def say(console: Console, text: str = "", style: str = "") -> None:
    """Print text without markup or wrapping, so that a command in it can be pasted."""
    console.print(Text(printable(text), style), soft_wrap=True)


def show(console: Console, summary: Summary) -> None:
    """Print the failures, the table of verdicts, the notes, the headline and the gaps."""
    for result in summary.troubles:
        title, _, rest = failure_message(result, summary.info, _TENSORS_PER_FAILURE).partition("\n")
        say(console, title, "bold red")
        say(console, rest + "\n")
    if summary.unshown_troubles:
        say(console, f"{summary.unshown_troubles} more are in cases.csv and report.html.\n")
    header, *rows = summary.table()
    if rows:
        table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in rows:
            table.add_row(*row[:2], *(Text(cell, _style(cell)) for cell in row[2:]))
        width = sum(max(len(row[i]) for row in (header, *rows)) + 3 for i in range(len(header)))
        table.width = width - 3  # Otherwise rich truncates verdicts in a narrow terminal.
        console.print(table, crop=False)
        say(console)
    for line in first_few(summary.remarks, _SHOWN_NOTES):
        say(console, line, "dim")
    for text in filter(None, (summary.condition, summary.incompleteness)):
        say(console, text, "bold")
    say(console, summary.info.engine_note)
    say(console, summary.verdict, f"bold {_COLOURS[summary.exit_code]}")
    if summary.gaps:
        say(console, "\n  ".join(["Not checked:", *first_few(summary.not_checked, _SHOWN_NOTES)]))


def _style(cell: str) -> str:
    word = cell.partition(" ")[0].lower()
    return "bold red" if word in TROUBLE else "green" if word == "pass" else "dim"
