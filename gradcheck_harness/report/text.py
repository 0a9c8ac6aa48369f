"""Wording that all views share, and the escapes that keep foreign text mere text."""

import re
import shlex
import zlib
from collections.abc import Iterable, Sequence

from ..judge.results import CaseResult, RunInfo, TensorRow
from ..judge.wording import on_rank

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "'")


def printable(text: str) -> str:
    """Spell out what a terminal would obey and XML would reject."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def spreadsheet_safe(text: str) -> str:
    text = printable(text)
    return f"'{text}" if text.lstrip(" \n").startswith(FORMULA_STARTS) else text


def markdown(text: str) -> str:
    # An underscore inside a word is no emphasis, so names stay readable in the source.
    line = " ".join(printable(text).split())
    line = re.sub(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
    return line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def bullets(lines: Iterable[str]) -> str:
    """Return a Markdown list of plain text."""
    return "\n".join(f"- {markdown(line)}" for line in lines)


def first_few(lines: Sequence[str], most: int) -> list[str]:
    rest = [f"and {len(lines) - most} more, which report.html lists"] if lines[most:] else []
    return [*lines[:most], *rest]


def fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text).rstrip()}\n{fence}"


def rerun_command(case: str, info: RunInfo) -> str:
    """Its reports get a folder of their own, so that they replace none that is being read."""
    run = zlib.crc32(info.provenance.encode(errors="replace"))
    return (
        f"gradcheck verify --out reports/rerun-{run:08x} --device {info.engine} "
        f"--case {shlex.quote(case)}"
    )


def error_size(row: TensorRow) -> str:
    if row.rel_error is not None:
        return f"relative error {row.rel_error:.2g}"
    return "not finite" if row.status == "nan" else row.status


def tensor_lines(result: CaseResult, most: int) -> list[str]:
    return [
        f"{on_rank(row.tensor, row.rank, result.ranks)}, step {row.step}: {error_size(row)}; "
        f"{row.diagnosis}"
        for row in result.worst_parameters(most)
    ]


def failure_message(result: CaseResult, info: RunInfo, most: int = 5) -> str:
    """Return all that is needed to understand one bad result. It ends with the line to paste."""
    lines = [f"{result.status.upper()} {result.case}", f"  {result.reason}"]
    lines += [f"    {line}" for line in tensor_lines(result, most) if result.status != "unstable"]
    return printable("\n".join([*lines, f"  {rerun_command(result.case, info)}"]))
