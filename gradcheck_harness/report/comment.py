"""The files that `gradcheck diff` writes, such as the pull request's comment and diff.csv."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from io import StringIO
from typing import NamedTuple

from ..core.ids import case_id
from ..core.results import ExitCode
from ..core.wording import counted
from .changes import CHANGES, ChangedLine, Comparison, Example
from .files import run_json_text
from .text import bullets, fenced, markdown

FILES = "comment.md", "diff.csv", "unreached.txt", "run.json"
COMMENT, TABLE, UNREACHED, VERDICT = FILES
_TITLES = {
    "new": "Broken by this change",
    "changed": "Failing in another way than before",
    "unchecked": "Failing on HEAD, where BASE gives no verdict",
    "fixed": "Fixed",
}
_SHOWN_KINDS, _SHOWN_LINES = 4, 25


class Paragraph(NamedTuple):
    """A piece of the comment, which can be rendered as Markdown or for a terminal."""

    kind: str
    """`title`, `text`, `list`, or the language of a code block."""
    lines: Sequence[str]


def headline(found: Comparison) -> str:
    """Return the verdict and the number of cases with each kind of change, on one line."""
    counts = found.counts
    word = "PARTLY VERIFIED" if found.gaps else "VERIFIED"
    word = "FAILED" if counts["new"] else "INCONCLUSIVE" if found.is_inconclusive else word
    parts = [", ".join(f"{counts[change]} {change}" for change in CHANGES if counts[change])]
    if found.unreached:
        parts.append(f"{counted(len(found.unreached), 'changed line')} never ran")
    if found.not_run:
        parts.append(f"{counted(found.not_run, 'case')} did not run")
    if word == "PARTLY VERIFIED" and found.exit_code != ExitCode.VERIFIED:
        parts.append("--strict allows no gaps")
    return f"{word}: {'; '.join(filter(None, parts))}"


def blocks(found: Comparison) -> list[Paragraph]:
    """Return the body, which the comment and the terminal share."""
    body: list[Paragraph] = []
    for change, title in _TITLES.items():
        if examples := found.examples.get(change):
            body += [Paragraph("title", [title]), *_examples(examples, found.info.engine)]
    if found.unreached:
        body += [
            Paragraph("title", ["Changed lines that no case ran"]),
            *_unreached(found.unreached),
        ]
    ran = found.changed_statements - len(found.unreached)
    closing = (
        f"Of {counted(found.changed_statements, 'changed statement')}, {ran} ran."
        if found.changed_statements
        else "No statement differs."
    )
    if old := sum(pair.change == "same" and pair.head.status != "pass" for pair in found.pairs):
        closing += f" {counted(old, 'case')} failed in the same way before."
    if gained := found.counts["unchecked"] - len(found.doubtful):
        closing += f" {counted(gained, 'case')} passed on HEAD, with no verdict on BASE."
    closing += "" if found.had_fp8 or found.concerns_fp8 else " No case had FP8."
    return [
        *body,
        Paragraph("title", ["What ran"]),
        Paragraph("text", [f"{closing} {found.info.engine_note}"]),
    ]


def run_json(found: Comparison) -> str:
    """Return run.json, which holds the verdict, the gaps and a description of the run."""
    outcome = {
        "base": found.base,
        "head": found.head,
        "complete": not found.not_run,
        "exit_code": found.exit_code,
        "verdict": headline(found),
        "changes": found.counts,
        "not_checked": list(map(asdict, found.gaps)),
    }
    return run_json_text(found.info, outcome)


def comment(found: Comparison) -> str:
    """Return comment.md, for pasting into the pull request."""
    top = [Paragraph("text", [f"gradcheck diff: BASE is {found.base}, and HEAD is {found.head}."])]
    if gaps := [gap.text for gap in found.gaps]:
        top += [Paragraph("title", ["Not checked"]), Paragraph("list", gaps)]
    parts = [f"### {markdown(headline(found))}", *map(_as_markdown, top + blocks(found))]
    return "\n\n".join(parts) + "\n"


def _as_markdown(block: Paragraph) -> str:
    if block.kind not in ("title", "text", "list"):
        return fenced("\n".join(block.lines), block.kind)
    text = bullets(block.lines) if block.kind == "list" else markdown(block.lines[0])
    # GitHub treats an @ at the start of a word as a mention, and would notify that user.
    return ("#### " if block.kind == "title" else "") + re.sub(r"(?<!\w)@", "@<!-- -->", text)


def table(found: Comparison) -> str:
    """Return diff.csv, which has each case's status on both sides."""
    from .tables import CsvWriter

    writer = CsvWriter(text := StringIO(), ("case", "base", "head", "change"))
    writer.extend((case_id(p.case), p.base.status, p.head.status, p.change) for p in found.pairs)
    writer.flush()
    return text.getvalue()


def unreached(found: Comparison) -> str:
    """Return unreached.txt, which lists every changed line that no case ran."""
    sides = {False: found.head, True: found.base}
    return "".join(f"{sides[s.is_removed]}:{s.number}: {s.text}\n" for s in found.unreached)


def _examples(examples: Sequence[Example], engine: str) -> list[Paragraph]:
    found = []
    for case, result, count, known in examples[:_SHOWN_KINDS]:
        reason = f"{counted(count, 'case')}, such as: {result.reason.rstrip('. ')}. {known}"
        plain, source = case_id(case.with_source("installed")), str(case.source)
        words = "--device", engine, "--graph-source", source, "--case", plain
        command = f"gradcheck verify {shlex.join(words)}"
        found += [Paragraph("text", [reason.strip()]), Paragraph("sh", [command])]
    if rest := sum(example.cases for example in examples[_SHOWN_KINDS:]):
        found.append(
            Paragraph("text", [f"{TABLE} has {counted(rest, 'more case')} of other kinds."])
        )
    return found


def _unreached(all_lines: Sequence[ChangedLine]) -> list[Paragraph]:
    """List the changed lines that never ran.

    No case passes invalid arguments, so `raise` statements are expected among these lines, and are
    given only by their line numbers.
    """
    raising = [str(line.number) for line in all_lines if line.raises and not line.is_removed]
    others = [line for line in all_lines if line.is_removed or not line.raises]
    lines = [f"{'+-'[s.is_removed]}{s.number:5} {s.text.strip()}" for s in others[:_SHOWN_LINES]]
    if len(others) > len(lines):
        lines.append(f" and {len(others) - len(lines)} more in {UNREACHED}")
    text = (
        f"The raise statements at lines {', '.join(raising)} did not run, because no case passes "
        "invalid arguments."
    )
    listing = [Paragraph("diff", lines)] if lines else []
    return [*listing, Paragraph("text", [text])] if raising else listing
