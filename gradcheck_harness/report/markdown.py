"""summary.md, for a CI job's summary page."""

from ..core.results import CaseResult
from .summary import SHOWN_TENSORS, Summary
from .text import (
    LONGEST_COMMAND,
    bullets,
    fenced,
    first_few,
    heading,
    last_output,
    markdown,
    quoted,
    rerun_command,
    tensor_lines,
)

_SHOWN_NOTES = 30


def answer_blocks(result: CaseResult) -> list[str]:
    """Return a bad result's explanation as blocks of Markdown."""
    found, notes = result.explained()
    blocks = [
        markdown(found.what),
        bullets(tensor_lines(result, SHOWN_TENSORS)),
        markdown(found.where),
        fenced("\n".join(quoted(found.lines)), "text") if found.lines else "",
        *map(markdown, found.why),
        found.fix and f"**Fix:** {markdown(found.fix)}",
        markdown(notes),
    ]
    return list(filter(None, blocks))


def render(summary: Summary) -> str:
    """Return the text of summary.md."""
    info = summary.info
    header, *rows = summary.table()
    blocks = [f"# {markdown(summary.verdict)}"]
    if summary.gaps:
        blocks += ["Not checked:", bullets(first_few(summary.not_checked, _SHOWN_NOTES))]
    blocks += [
        markdown(info.engine_note),
        markdown(info.provenance),
        *(f"**{markdown(text)}**" for text in (summary.incompleteness, summary.condition) if text),
    ]
    if rows:
        table = header, ["---"] * len(header), *rows
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in table))
    for result in summary.troubles:
        blocks += [f"## {markdown(heading(result))}", *answer_blocks(result)]
        blocks += [fenced(output, "text")] if (output := last_output(result)) else []
        if len(command := rerun_command(result, info)) > LONGEST_COMMAND:
            blocks += [
                "<details><summary>Run it again</summary>",
                fenced(command, "sh"),
                "</details>",
            ]
        elif command:
            blocks.append(fenced(command, "sh"))
    if summary.unshown_troubles:
        blocks.append(f"{summary.unshown_troubles} more are in cases.csv and report.html.")
    if summary.remarks:
        blocks += ["## Notes", bullets(first_few(summary.remarks, _SHOWN_NOTES))]
    facts = [f"{name} {version}" for name, version in info.versions.items()]
    facts += [
        f"graph source {name}: SHA-256 {sha[:16]}" for name, sha in info.graph_sources.items()
    ]
    blocks += ["## Environment", bullets(facts)]
    return "\n\n".join(blocks) + "\n"
