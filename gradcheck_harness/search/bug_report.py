"""The files that make a shrunk case a report that upstream can act on."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..core.case import Case
from ..core.failure import Failure
from ..core.redaction import redact
from ..core.results import CaseResult, RunInfo
from ..process.pool import Pool
from ..report.text import bullets, fenced, markdown, printable, rerun_command, tensor_lines
from ..sources.files import SWAPPED_FILE, GraphSource
from ..workloads.megatron.jobs.command import launch_script
from .neighbours import Setting, apply, as_flag

FILES = ("repro.py", "control.py", "issue.md", SWAPPED_FILE)
JOB_FILES = ("repro.sh", "issue.md", SWAPPED_FILE)
_SHOWN_TENSORS = 8


class BugReport(NamedTuple):
    files: dict[str, bytes]
    trial: str
    """What came of running repro.py, or that it was not run."""


def bug_report(
    pool: Pool, info: RunInfo, case: Case, failure: CaseResult, workarounds: Sequence[Setting]
) -> BugReport:
    """`control.py` is the same script with one of the workarounds."""
    source = pool.source(case.graph_source)
    script = pool.reproducer(case, failure)
    trial = _trial(pool, info, case, script) if script else ""
    texts = {"repro.py": script and f"# {printable(trial)}\n{script}"}
    # The last, because a feature turned off says more than a smaller pipeline.
    control = [setting for setting in workarounds if setting[0] != "graph_source"][-1:]
    control = control if texts["repro.py"] else []
    if control and (passing := apply(case, dict(control))):
        texts["control.py"] = pool.reproducer(passing, failure)
    flags = [f"`{as_flag(s)}`" + " (control.py)" * (s in control) for s in workarounds]
    texts["issue.md"] = _issue(info, source, failure, flags, texts["repro.py"], trial)
    return BugReport(_files(texts, source if texts["repro.py"] else None), trial)


def job_report(
    pool: Pool, info: RunInfo, case: Case, failure: CaseResult, answer: str
) -> dict[str, bytes]:
    """`answer` says which flags matter."""
    source, script = pool.sources.get(case.graph_source), redact(launch_script(case))
    symptom = "raises" if failure.status == "error" else "gives other numbers than eager training"
    blocks = [f"# Megatron with CUDA graphs {symptom}", *_symptoms(failure), markdown(answer)]
    blocks += ["## To reproduce", fenced(script, "sh"), *_environment(info, source)]
    return _files({"repro.sh": script, "issue.md": "\n\n".join(blocks) + "\n"}, source)


def _files(texts: Mapping[str, str | None], source: GraphSource | None) -> dict[str, bytes]:
    written = {name: text.encode(errors="backslashreplace") for name, text in texts.items() if text}
    return written | ({SWAPPED_FILE: source.content} if source and source.is_swapped else {})


def _symptoms(failure: CaseResult) -> list[str]:
    lines, trace = tensor_lines(failure, _SHOWN_TENSORS), failure.traceback
    return list(filter(None, [markdown(failure.reason), bullets(lines), trace and fenced(trace)]))


def _environment(info: RunInfo, source: GraphSource | None) -> list[str]:
    facts = [info.engine_note, *(f"{name} {version}" for name, version in info.versions.items())]
    facts += [f"graph.py: {source.name}, SHA-256 {source.sha256}"] if source else []
    facts += [f"{name}={value}" for name, value in info.environment.items()]
    return ["## Environment", bullets(facts)]


def _trial(pool: Pool, info: RunInfo, case: Case, script: str) -> str:
    if info.engine == "cpu":
        return (
            "repro.py was not run: this was found on emulated graphs, and a GPU may spare so small "
            "a case. Run it before you file this."
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, SWAPPED_FILE).write_bytes(pool.source(case.graph_source).content)
        (path := Path(folder, "repro.py")).write_text(script, encoding="utf-8")
        code, line = pool.run_script(case, path)
    shows = "exits 1" if code else "does NOT show the failure"
    return f"repro.py was run on {info.device}, and {shows}: {line}"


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
    if failure.failure == Failure("freed memory"):
        symptom, expected = "writes to freed memory", "The graphs write only to live tensors."
    title = f"# `make_graphed_callables` {symptom} in {markdown(failure.case)}"
    blocks = [title, *_symptoms(failure), "## To reproduce"]
    if script:
        blocks += [_how_to_run(source), markdown(trial), fenced(script, "python")]
    blocks += ["With gradcheck-harness:", fenced(rerun_command(failure, info), "sh")]
    blocks += ["## Expected", expected]
    if passing:
        blocks[-1] += " They do with any one of these changes:"
        blocks.append("\n".join(f"- {flag}" for flag in passing))
    return "\n\n".join([*blocks, *_environment(info, source)]) + "\n"


def _how_to_run(source: GraphSource) -> str:
    text = "On a GPU this prints what goes wrong, and exits 1."
    if source.is_swapped:
        text += f" Put the graph.py of {markdown(source.name)} beside it as `{SWAPPED_FILE}`."
    return text
