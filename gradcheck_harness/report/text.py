"""Wording that all views share, and the escapes that keep foreign text mere text."""

import re
import shlex
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ..core.case import AXES, flag_name
from ..core.redaction import redact
from ..core.results import CaseResult, RunInfo, TensorRow
from ..judge.wording import on_rank

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_RUN_FLAGS = {
    "--eager": "eager_command",
    "--steps": "steps",
    "--seed": "seed",
    "--tolerance": "tolerance",
}
_OUTPUT_LINES = 15
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "'")


def printable(text: str) -> str:
    """Spell out what a terminal would obey and XML would reject, and hide any secret."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], redact(text))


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


def rerun_command(result: CaseResult, info: RunInfo) -> str:
    """Its reports get a folder of their own, so that they replace none that is being read."""
    if result.has_counts:
        return verify_command(info) + shlex.quote(result.case)
    if result.is_job:
        given = [
            f"{flag_name(name)}={value}"
            for name, axis in AXES.items()
            if (value := result.settings[name]) not in (None, axis.default_for("megatron"))
            and name != "workload"
        ]
        return f"gradcheck verify {_rerun_flags(info)} {shlex.join(given)}"
    if info.settings.get("function"):
        return ""
    values = {flag: result.settings[name] for flag, name in _RUN_FLAGS.items()}
    given = [word for flag, value in values.items() if value for word in (flag, str(value))]
    given += ["--in-place"] if result.file_protection == "none" else []
    words = ["sh", "-c", result.command]
    with suppress(ValueError):
        if shlex.join(shlex.split(result.command)) == result.command:  # it asks nothing of a shell
            words = shlex.split(result.command)
    return f"gradcheck run {_rerun_flags(info)} {shlex.join([*given, '--', *words])}"


def verify_command(info: RunInfo) -> str:
    """Return the start of a command that a case's id completes."""
    return f"gradcheck verify {_rerun_flags(info)} --case "


def _rerun_flags(info: RunInfo) -> str:
    run = zlib.crc32(info.provenance.encode(errors="replace"))
    return f"--out reports/rerun-{run:08x} --device {info.engine}"


def error_size(row: TensorRow) -> str:
    if row.rel_error is not None:
        return f"relative error {row.rel_error:.2g}"
    return "not finite" if row.status == "nan" else row.status


def label(name: str, kind: str, rank: int, ranks: int) -> str:
    """A parameter's bare name stands for its gradient."""
    return on_rank(f"{name} (updated)" if kind == "weight" else name, rank, ranks)


def tensor_lines(result: CaseResult, most: int) -> list[str]:
    return [
        f"{label(row.tensor, row.kind, row.rank, result.ranks)}, step {row.step}: "
        f"{error_size(row)}; {row.diagnosis}"
        for row in result.worst_parameters(most)
    ]


def last_output(result: CaseResult) -> str:
    """Return the end of what a program printed, if it ended in an error."""
    lines = result.traceback.strip().splitlines() if result.is_program else []
    return "\n".join(lines[-_OUTPUT_LINES:])


def failure_message(result: CaseResult, info: RunInfo, most: int = 5) -> str:
    """Return all that is needed to understand one bad result. It ends with the line to paste."""
    lines = [f"{result.status.upper()} {result.title}", f"  {result.reason}"]
    lines += [f"    {line}" for line in tensor_lines(result, most) if result.status != "unstable"]
    if output := last_output(result):
        lines += ["  Its last output:", *(f"    | {line}" for line in output.splitlines())]
    return printable("\n".join([*lines, f"  {rerun_command(result, info)}"]).rstrip())
