"""Writing the bug report for a shrunk stack: a reproducer, a control and the text of an issue."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...core.case import Case
from ...core.failure import Crash, Exceptional, Failure, HostRead, TimeOut, UseAfterFree
from ...core.results import CaseResult, RunInfo
from ...process.confirm import Outcome
from ...process.messages import ScriptEnd
from ...process.pool import Pool
from ...report.text import fenced, markdown, printable, rerun_command
from ...search.investigation import (
    BugReport,
    Investigation,
    Setting,
    as_files,
    as_flag,
    environment_blocks,
    symptom_blocks,
)
from ...sources.files import SWAPPED_FILE, GraphSource


class StackInvestigation(Investigation):
    """Writes a reproducer that needs only torch and TE."""

    file_names = ("repro.py", "control.py", "issue.md", SWAPPED_FILE)

    def report(
        self,
        pool: Pool,
        info: RunInfo,
        original: Any,
        smallest: Outcome,
        workarounds: tuple[Sequence[Setting], Sequence[Setting]],
    ) -> BugReport:
        return bug_report(pool, info, *smallest, workarounds[1])


def bug_report(
    pool: Pool, info: RunInfo, case: Case, failure: CaseResult, workarounds: Sequence[Setting]
) -> BugReport:
    """Return repro.py, issue.md, and control.py, which is repro.py with one of the workarounds."""
    source = pool.source(case.value("graph_source"))
    script = pool.reproducer(case, failure)
    trial = _trial(pool, info, case, failure, script) if script else ""
    texts = {"repro.py": script and f"# {printable(trial)}\n{script}"}
    # Take the last workaround. Features come after counts, and a control that turns a feature off
    # says more about the cause than one with a smaller pipeline.
    control = [s for s in workarounds if s[0] != "graph_source"][-1:] if script else []
    if control and (passing := case.changed(dict(control))):
        texts["control.py"] = pool.reproducer(passing, failure)
    flags = [
        f"`{as_flag(s)}`" + (" (control.py)" if s in control and "control.py" in texts else "")
        for s in workarounds
    ]
    texts["issue.md"] = _issue(info, source, failure, flags, texts["repro.py"], trial)
    return BugReport(as_files(texts, source if texts["repro.py"] else None), trial)


def _trial(pool: Pool, info: RunInfo, case: Case, result: CaseResult, script: str) -> str:
    """Run the reproducer if there is a GPU, and return a sentence on whether it shows the
    failure."""
    if info.engine == "cpu":
        return (
            "repro.py was not run: this was found on emulated graphs, and on a GPU so small a case "
            "may not fail. Run it before you file this."
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, SWAPPED_FILE).write_bytes(pool.source(case.value("graph_source")).content)
        (path := Path(folder, "repro.py")).write_text(script, encoding="utf-8")
        end = pool.run_script(case, path)
    outcome = "does NOT show the failure" if end.kind == "passed" else "fails in ANOTHER way"
    if _is_same_failure(end, result.failure):
        outcome = "shows the failure"
    return f"repro.py was run on {info.device}, and {outcome}: {end.last_line}"


def _is_same_failure(end: ScriptEnd, failure: Failure | None) -> bool:
    """Return whether the reproducer failed as its case did. A broken script also exits 1."""
    if isinstance(failure, Exceptional):
        return end.kind == "raised" and end.last_line.startswith(f"{failure.exception}:")
    if isinstance(failure, HostRead):
        return end.kind == "raised"
    return end.kind == ("crashed" if isinstance(failure, Crash | TimeOut) else "found a difference")


def _issue(
    info: RunInfo,
    source: GraphSource,
    failure: CaseResult,
    passing: list[str],
    script: str | None,
    trial: str,
) -> str:
    symptom = "raises" if failure.status == "error" else "differs from eager training"
    expected = "Graphed and eager training agree bit for bit."
    if isinstance(failure.failure, UseAfterFree):
        symptom, expected = "writes to freed memory", "The graphs write only to live tensors."
    title = f"# `make_graphed_callables` {symptom} in {markdown(failure.case)}"
    blocks = [title, *symptom_blocks(failure), "## To reproduce"]
    if script:
        blocks += [_how_to_run(source), markdown(trial), fenced(script, "python")]
    blocks += ["With gradcheck-harness:", fenced(rerun_command(failure, info), "sh")]
    blocks += ["## Expected", expected]
    if passing:
        blocks[-1] += " They do with any one of these changes:"
        blocks.append("\n".join(f"- {flag}" for flag in passing))
    return "\n\n".join([*blocks, *environment_blocks(info, source)]) + "\n"


def _how_to_run(source: GraphSource) -> str:
    text = "On a GPU this prints what goes wrong, and exits 1."
    if source.is_swapped:
        text += f" Put the graph.py of {markdown(source.name)} beside it as `{SWAPPED_FILE}`."
    elif source.is_whole:
        text += f" It needs the Transformer Engine of {markdown(source.name)} to be installed."
    return text
