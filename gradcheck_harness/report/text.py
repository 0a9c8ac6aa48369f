"""Wording that all reports share, and escaping for text that comes from the user's code."""

import math
import re
from collections.abc import Iterable, Sequence

from ..core.failure import WrongNumbers
from ..core.origin import SourceLine
from ..core.redaction import redact
from ..core.results import CaseResult, RunInfo, TensorRow
from ..core.wording import UNEXPLAINED, on_rank
from ..core.workload import workload_of

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_OUTPUT_LINES = 15
LONGEST_COMMAND = 400
"""A longer command, such as a whole Megatron job, is kept out of the way of the answer."""
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "'")


def printable(text: str) -> str:
    """Redact secrets, and escape the control characters that a terminal obeys or XML rejects."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], redact(text))


def spreadsheet_safe(text: str) -> str:
    """Return printable text, with a leading quote if a spreadsheet would read it as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip(" \n").startswith(FORMULA_STARTS) else text


def markdown(text: str) -> str:
    """Return the text on one line, escaped so that Markdown shows it literally."""
    # An underscore inside a word does not start emphasis. Leaving it keeps names readable.
    line = " ".join(printable(text).split())
    line = re.sub(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    return line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def bullets(lines: Iterable[str]) -> str:
    """Return a Markdown list of plain text."""
    return "\n".join(f"- {markdown(line)}" for line in lines)


def first_few(lines: Sequence[str], most: int) -> list[str]:
    """Return at most `most` lines, followed by a line that counts the rest."""
    rest = [f"and {len(lines) - most} more, which report.html lists"] if lines[most:] else []
    return [*lines[:most], *rest]


def fenced(text: str, language: str = "") -> str:
    """Return a Markdown code block, with a fence longer than any run of backticks in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"


def title(result: CaseResult) -> str:
    """Return what a case is called in messages."""
    return workload_of(result).title(result.case, result.settings)


def named_cause(result: CaseResult) -> str:
    """Return a program's cause in brackets, if the docs explain it under that name."""
    is_named = not isinstance(result.failure, WrongNumbers) or result.failure.mistake
    return f" [{result.cause}]" if result.cause and is_named and not result.cell else ""


def heading(result: CaseResult) -> str:
    """Return the first line of a bad result, such as `FAIL python train.py [frozen number]`."""
    return f"{result.status.upper()} {title(result)}{named_cause(result)}"


def rerun_command(result: CaseResult, info: RunInfo) -> str:
    """Return the command that checks a case again, or nothing if there is none."""
    return workload_of(result).rerun_command(result, info)


def _error_size(row: TensorRow) -> str:
    if row.rel_error is not None:
        return f"relative error {row.rel_error:.2g}"
    return "not finite" if row.status == "nan" else row.status


def label(name: str, kind: str, rank: int, ranks: int) -> str:
    """Return a tensor's name for display. A parameter's bare name stands for its gradient."""
    return on_rank(f"{name} (updated)" if kind == "weight" else name, rank, ranks)


def tensor_lines(result: CaseResult, most: int) -> list[str]:
    """Return a line for each of the worst tensors, with its step, error and diagnosis."""
    return [
        (
            f"{label(row.tensor, row.kind, row.rank, result.ranks)}, step {row.step}: "
            f"{_error_size(row)}"
        )
        + ("" if row.diagnosis in ("", UNEXPLAINED) else f"; {row.diagnosis}")
        for row in result.worst_parameters(most)
    ]


def line_heading(line: SourceLine) -> str:
    """Return the line above a quoted source line, such as `train.py:19 in update`."""
    function, caption = (
        line.function and f" in {line.function}",
        line.caption and f" ({line.caption})",
    )
    return f"{line.place}{function}{caption}"


def quoted(lines: Sequence[SourceLine]) -> list[str]:
    """Return source lines as a compiler prints them, each under its heading."""
    return [
        text
        for line in lines
        for text in (
            line_heading(line),
            line.text and f"{line.place.rpartition(':')[2]:>5} | {line.text}",
        )
        if text
    ]


def last_output(result: CaseResult) -> str:
    """Return the end of what a program printed, if it ended in an error."""
    lines = [] if workload_of(result).trains_in_worker else result.traceback.strip().splitlines()
    return "\n".join(lines[-_OUTPUT_LINES:])


def failure_message(
    result: CaseResult, info: RunInfo, most: int = 5, longest_command: float = math.inf
) -> str:
    """Describe a bad result in full. The last line is the command that checks the case again."""
    found, notes = result.explained()
    if len(command := rerun_command(result, info)) > longest_command:
        command = "The command that checks it again is in summary.md and report.html."
    worst = [f"  {line}" for line in tensor_lines(result, most) if result.status != "unstable"]
    output = [f"  | {line}" for line in last_output(result).splitlines()]
    blocks = [
        [found.what, *worst],
        [found.where, *quoted(found.lines), *found.why],
        [found.fix and f"Fix: {found.fix}"],
        ["Its last output:", *output] if output else [],
        [notes, command],
    ]
    texts = ("\n".join(f"  {line}" for line in block if line) for block in blocks)
    return printable(f"{heading(result)}\n" + "\n\n".join(filter(None, texts)))
