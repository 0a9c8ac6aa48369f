"""What `diff` writes: a comment for the pull request, and diff.csv."""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from io import StringIO
from typing import NamedTuple

from ..core.ids import case_id
from ..core.redaction import redacted
from ..core.results import ExitCode
from ..core.wording import counted
from .changes import CHANGES, Difference, Example, SourceLine
from .text import bullets, fenced, markdown

COMMENT, TABLE, UNREACHED, VERDICT = "comment.md", "diff.csv", "unreached.txt", "run.json"
_TITLES = {
    "new": "Broken by this change",
    "changed": "Failing in another way than before",
    "unchecked": "Failing on HEAD, where BASE gives no verdict",
    "fixed": "Fixed",
}
_SHOWN_KINDS, _SHOWN_LINES = 4, 25


class Block(NamedTuple):
    kind: str
    """`title`, `text`, `list`, or the language of code."""
    lines: Sequence[str]


def headline(found: Difference) -> str:
    counts = found.counts
    word = "PARTLY VERIFIED" if found.gaps else "VERIFIED"
    word = "FAILED" if counts["new"] else "INCONCLUSIVE" if found.is_inconclusive else word
    parts = [", ".join(f"{counts[change]} {change}" for change in CHANGES if counts[change])]
    parts += [f"{counted(len(found.unreached), 'changed line')} never ran"] * bool(found.unreached)
    parts += [f"{counted(found.not_run, 'case')} did not run"] * bool(found.not_run)
    if word == "PARTLY VERIFIED" and found.exit_code != ExitCode.VERIFIED:
        parts.append("--strict wants all checked")
    return f"{word}: {'; '.join(filter(None, parts))}"


def blocks(found: Difference) -> list[Block]:
    """Return the body, which the comment and the terminal share."""
    body: list[Block] = []
    for change, title in _TITLES.items():
        if examples := found.examples.get(change):
            body += [Block("title", [title]), *_examples(examples, found.info.engine)]
    if found.unreached:
        body += [Block("title", ["Changed lines that no case ran"]), *_unreached(found.unreached)]
    ran, old = found.changed_statements - len(found.unreached), _old_failures(found)
    closing = (
        f"Of {counted(found.changed_statements, 'changed statement')}, {ran} ran."
        if found.changed_statements
        else "No statement differs."
    )
    closing += f" {counted(old, 'case')} failed alike before." * bool(old)
    if gained := found.counts["unchecked"] - len(found.doubtful):
        closing += f" {counted(gained, 'case')} passed on HEAD, with no verdict on BASE."
    closing += " No case had FP8." * (not found.had_fp8 and not found.concerns_fp8)
    return [
        *body,
        Block("title", ["What ran"]),
        Block("text", [f"{closing} {found.info.engine_note}"]),
    ]


def not_checked(found: Difference) -> list[Block]:
    """Return the gaps, which stand right under the headline."""
    lines = [gap.text for gap in found.gaps]
    return [Block("title", ["Not checked"]), Block("list", lines)] if lines else []


def run_json(found: Difference) -> str:
    """Return the verdict and its gaps, with what ran, for a program to read."""
    about = {name: value for name, value in found.info.to_json().items() if name != "cases"}
    outcome = {
        "base": found.base,
        "head": found.head,
        "complete": not found.not_run,
        "exit_code": found.exit_code,
        "verdict": headline(found),
        "changes": found.counts,
        "not_checked": list(map(asdict, found.gaps)),
    }
    return json.dumps(redacted(about | outcome), indent=2) + "\n"


def comment(found: Difference) -> str:
    sides = Block("text", [f"gradcheck diff: BASE is {found.base}, and HEAD is {found.head}."])
    body = sides, *not_checked(found), *blocks(found)
    parts = [f"### {markdown(headline(found))}", *map(_as_markdown, body)]
    return "\n\n".join(parts) + "\n"


def _as_markdown(block: Block) -> str:
    if block.kind not in ("title", "text", "list"):
        return fenced("\n".join(block.lines), block.kind)
    text = bullets(block.lines) if block.kind == "list" else markdown(block.lines[0])
    # An @ after anything but a letter would notify someone.
    return "#### " * (block.kind == "title") + re.sub(r"(?<!\w)@", "@<!-- -->", text)


def table(found: Difference) -> str:
    from .tables import CsvWriter

    writer = CsvWriter(text := StringIO(), ("case", "base", "head", "change"))
    writer.extend((case_id(p.case), p.base.status, p.head.status, p.change) for p in found.pairs)
    writer.flush()
    return text.getvalue()


def unreached(found: Difference) -> str:
    sides = {False: found.head, True: found.base}
    return "".join(f"{sides[s.is_removed]}:{s.number}: {s.text}\n" for s in found.unreached)


def _examples(examples: Sequence[Example], engine: str) -> list[Block]:
    found = []
    for case, result, count, known in examples[:_SHOWN_KINDS]:
        reason = f"{counted(count, 'case')}, such as: {result.reason.rstrip('. ')}. {known}"
        plain, source = case_id(case.with_source("installed")), str(case.source)
        words = "--device", engine, "--graph-source", source, "--case", plain
        command = f"gradcheck verify {shlex.join(words)}"
        found += [Block("text", [reason.strip()]), Block("sh", [command])]
    if rest := sum(example.cases for example in examples[_SHOWN_KINDS:]):
        found.append(Block("text", [f"{TABLE} has {counted(rest, 'more case')} of other kinds."]))
    return found


def _unreached(all_lines: Sequence[SourceLine]) -> list[Block]:
    """The cases are legal calls, so a `raise` is expected here, and takes little room."""
    raising = [str(line.number) for line in all_lines if line.raises and not line.is_removed]
    others = [line for line in all_lines if line.is_removed or not line.raises]
    lines = [f"{'+-'[s.is_removed]}{s.number:5} {s.text.strip()}" for s in others[:_SHOWN_LINES]]
    lines += [f" and {len(others) - len(lines)} more in {UNREACHED}"] * (len(others) > len(lines))
    text = f"The raise statements at lines {', '.join(raising)}: no case is a wrong call."
    return [Block("diff", lines)] * bool(lines) + [Block("text", [text])] * bool(raising)


def _old_failures(found: Difference) -> int:
    return sum(pair.change == "same" and pair.head.status != "pass" for pair in found.pairs)
