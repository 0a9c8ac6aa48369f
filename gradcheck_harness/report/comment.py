"""The files that `gradcheck diff` writes, such as the pull request's comment and diff.csv."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from io import StringIO
from itertools import groupby
from typing import NamedTuple

from ..core.case import flag_name
from ..core.ids import case_id
from ..core.results import CaseResult, ExitCode
from ..core.wording import counted, rerun_flags, some_of
from .changes import CHANGES, SHOWN_EXAMPLES, Change, ChangedLine, Comparison, Example, Pair
from .files import run_json_text
from .text import fenced, markdown, printable, quoted

FILES = "comment.md", "diff.csv", "unreached.txt", "run.json"
COMMENT, TABLE, UNREACHED, _ = FILES
_TITLES: dict[Change, str] = {
    "new": "Broken by this change",
    "changed": "Failing in another way than before",
    "unchecked": "Failing on HEAD, with no verdict on the change",
    "fixed": "Fixed",
}
_SHOWN_LINES = 25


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
    if found.old_failures:
        parts.append(f"{counted(len(found.old_failures), 'case')} failed on both sides")
    if found.moved:
        parts.append(f"the eager numbers moved in {counted(len(found.moved), 'case')}")
    if found.lacks_build:
        parts.append("the changed Python needs a build of its own")
    if found.unreached:
        parts.append(f"{counted(len(found.unreached), 'changed line')} never ran")
    if found.not_run:
        parts.append(f"the run was interrupted with {counted(found.not_run, 'case')} left")
    if word == "PARTLY VERIFIED" and found.exit_code != ExitCode.VERIFIED:
        parts.append("--strict allows no gaps")
    return f"{word}: {'; '.join(filter(None, parts))}"


def blocks(found: Comparison) -> list[Paragraph]:
    """Return the body for the comment and the terminal. What needs a reviewer's action is first."""
    gaps = [gap.text for gap in found.gaps]
    sections = {
        **{_TITLES[change]: _examples(found, change) for change in _TITLES if change != "fixed"},
        "Moved eager numbers": _moved(found),
        "Not checked": [Paragraph("list", gaps)] if gaps else [],
        "Changed lines that no case ran": _unreached(found.unreached, bool(found.old_failures)),
        _TITLES["fixed"]: _examples(found, "fixed"),
        "What ran": _what_ran(found),
    }
    titled = ([Paragraph("title", [title]), *body] for title, body in sections.items() if body)
    return [paragraph for section in titled for paragraph in section]


def files(found: Comparison) -> dict[str, bytes]:
    """Return the content of each file in `FILES`."""
    texts = comment(found), table(found), unreached(found), run_json(found)
    return dict(zip(FILES, (text.encode(errors="backslashreplace") for text in texts), strict=True))


def run_json(found: Comparison) -> str:
    """Return run.json, which holds the verdict, the gaps and a description of the run."""
    outcome = {
        "base": found.base.name,
        "head": found.head.name,
        "moved_numbers": [case_id(pair.case) for pair in found.moved],
        "complete": not found.not_run,
        "exit_code": found.exit_code,
        "verdict": headline(found),
        "changes": found.counts,
        "not_checked": list(map(asdict, found.gaps)),
    }
    return run_json_text(found.info, outcome)


def comment(found: Comparison) -> str:
    """Return comment.md, for pasting into the pull request."""
    parts = [f"### {markdown(headline(found))}", *map(_as_markdown, blocks(found))]
    return "\n\n".join(parts) + "\n"


def _as_markdown(block: Paragraph) -> str:
    if block.kind not in ("title", "text", "list"):
        return fenced("\n".join(block.lines), block.kind)
    prefix = {"title": "#### ", "list": "- "}.get(block.kind, "")
    return "\n".join(prefix + _inline(line) for line in block.lines)


def _inline(text: str) -> str:
    """Return a line as Markdown that shows it literally, but keeps code in backticks as code."""
    words = []
    for word in re.findall(r"`[^`\n]+`|[^`\s]+|`|\s+", printable(text)):
        if word.isspace():
            words.append(" ")
        elif word.startswith("`") and len(word) > 1 and not "".join(words[-1:]).endswith("`"):
            words.append(word)
        else:  # GitHub treats an @ at the start of a word as a mention, and would notify that user.
            words.append(re.sub(r"(?<!\w)@", "@<!-- -->", markdown(word)))
    return "".join(words)


def table(found: Comparison) -> str:
    """Return diff.csv, which has each case's status on both sides."""
    from .tables import CsvWriter

    writer = CsvWriter(text := StringIO(), ("case", "base", "head", "change"))
    writer.extend((case_id(p.case), p.base.status, p.head.status, p.change) for p in found.pairs)
    writer.flush()
    return text.getvalue()


def unreached(found: Comparison) -> str:
    """Return unreached.txt, which lists every changed line that no case ran."""
    sides = {False: found.head.name, True: found.base.name}
    lines = found.unreached
    return "".join(f"{sides[s.is_removed]}: {s.path}:{s.number}: {s.text}\n" for s in lines)


def _text(*sentences: str) -> list[Paragraph]:
    """Return one paragraph of these sentences, or none if all are empty."""
    return [Paragraph("text", [text])] if (text := " ".join(filter(None, sentences))) else []


def _examples(found: Comparison, change: Change) -> list[Paragraph]:
    examples = [example for example in found.examples if example.pair.change == change]
    body = [part for example in examples[:SHOWN_EXAMPLES] for part in _example(found, example)]
    rest = sum(example.cases for example in examples[SHOWN_EXAMPLES:])
    return body + _text(f"{TABLE} has {counted(rest, 'more case')}." if rest else "")


def _example(found: Comparison, example: Example) -> list[Paragraph]:
    """Describe an example's failure, or both if they differ, and give the command to repeat it."""
    pair = example.pair
    count = counted(example.cases, "case")
    before = _failure("On BASE:", pair.base) if pair.change in ("changed", "fixed") else []
    after = _failure("On HEAD:", pair.head) if pair.change != "fixed" else []
    side = found.base if pair.change == "fixed" else found.head
    words = shlex.join([flag_name(found.axis), side.name, "--case", case_id(pair.case)])
    return [
        *_text(f"{count}. This command repeats {'one of them' if example.cases > 1 else 'it'}:"),
        Paragraph("sh", [f"gradcheck verify {rerun_flags(found.info)} {words}"]),
        *before,
        *after,
        *_text(_what_changed(pair), _relation_to_change(example), _known_defect(example)),
    ]


def _failure(label: str, result: CaseResult) -> list[Paragraph]:
    explanation, notes = result.explained()
    return [
        *_text(label, explanation.what, explanation.where),
        *([Paragraph("console", quoted(explanation.lines))] if explanation.lines else []),
        *_text(*explanation.why, notes),
    ]


def _what_changed(pair: Pair) -> str:
    if pair.change != "changed":
        return ""
    if pair.base.failure != pair.head.failure:
        return f"The cause was `{pair.base.cause}`, and is now `{pair.head.cause}`."
    names = [name for _, name, *_ in sorted(pair.head.first_wrong - pair.base.first_wrong)]
    text = "These tensors are among the first to go wrong on HEAD, but not on BASE"
    return f"{text}: {some_of(names)}."


def _relation_to_change(example: Example) -> str:
    if example.changed_line:
        return f"The failure has its origin in a changed line: {example.changed_line}."
    if example.changed_file:
        return f"That module is defined in a changed file: {example.changed_file}."
    return ""


def _known_defect(example: Example) -> str:
    if example.known and example.pair.change == "new":
        return f"This case passes on BASE, so the change brings in an old fault. {example.known}"
    return example.known


def _moved(found: Comparison) -> list[Paragraph]:
    if not (moved := found.moved):
        return []
    simplest = min((case_id(pair.case) for pair in moved), key=len)
    return _text(
        f"Without graphs, HEAD gives other numbers than BASE in {len(moved)} of "
        f"{counted(len(found.with_references), 'case')}, such as {simplest}. Each side was judged "
        "against its own numbers, so make sure that the change is meant to move them."
    )


def _unreached(all_lines: Sequence[ChangedLine], has_old_failures: bool) -> list[Paragraph]:
    """List the changed lines that never ran, file by file.

    No case passes invalid arguments, so `raise` statements are expected among these lines, and are
    only counted.
    """
    others = list(dict.fromkeys(s for s in all_lines if s.is_removed or not s.raises))
    listing = []
    for path, lines in groupby(others[:_SHOWN_LINES], key=lambda line: line.path):
        listing += [f"@@ {path}"]
        listing += [f"{'+-'[s.is_removed]}{s.number:5} {s.text.strip()}" for s in lines]
    if others[_SHOWN_LINES:]:
        listing.append(f" and {len(others) - _SHOWN_LINES} more in {UNREACHED}")
    raising = sum(line.raises and not line.is_removed for line in all_lines)
    text = (
        f"{UNREACHED} also lists {counted(raising, 'raise statement')}. Those are not expected to "
        "run, because the cases use only valid arguments."
    )
    caveat = (
        "A line is also listed if it ran only in cases that fail on both sides, because their old "
        "failures could hide a new one."
    )
    notes = _text(text if raising else "", caveat if all_lines and has_old_failures else "")
    return [*([Paragraph("diff", listing)] if listing else []), *notes]


def _what_ran(found: Comparison) -> list[Paragraph]:
    ran = found.changed_statements - len(found.unreached)
    statements = f"Of {counted(found.changed_statements, 'changed statement')}, {ran} ran."
    old = found.old_failures
    causes = some_of([f"`{cause}`" for cause, _ in Counter(r.cause for r in old).most_common()])
    gained = found.counts["unchecked"] - len(found.doubtful)
    compared = 0 if found.moved else len(found.with_references)
    sides = {"BASE": found.base, "HEAD": found.head}
    return [
        *_text(*found.info.remarks),
        Paragraph("list", [f"{label} ran {side.what_runs}." for label, side in sides.items()]),
        *_text(
            statements
            if found.changed_statements
            else "No statement differs in the Python files that ran.",
            f"The eager numbers are unchanged, in {counted(compared, 'case')}." if compared else "",
            f"{counted(len(old), 'case')} failed in the same way on both sides: {causes}."
            if old
            else "",
            f"{counted(gained, 'case')} passed on HEAD, with no verdict on BASE." if gained else "",
        ),
        *_text(found.info.engine_note),
    ]
