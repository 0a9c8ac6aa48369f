"""The files that make a shrunk case a report that upstream can act on."""

from collections.abc import Sequence

from ..cases.case import Case
from ..report.text import bullets, fenced, markdown, rerun_command, tensor_lines
from ..results import FREED_MEMORY, CaseResult, RunInfo
from ..sweep.pool import Pool
from . import repro
from .neighbours import Setting, apply, as_flag
from .repro import SWAPPED_FILE

FILES = ("repro.py", "control.py", "issue.md", SWAPPED_FILE)
_SHOWN_TENSORS = 8


def files(
    pool: Pool, info: RunInfo, case: Case, failure: CaseResult, workarounds: Sequence[Setting]
) -> dict[str, bytes]:
    """Return the files by name. `control.py` is the same script with one of the workarounds."""
    source = pool.source(case.graph_source)
    texts = {"repro.py": repro.script(case, source, failure)}
    # The last, because a feature turned off says more than a smaller pipeline.
    control = [setting for setting in workarounds if setting[0] != "graph_source"][-1:]
    if control and (passing := apply(case, dict(control))):
        texts["control.py"] = repro.script(passing, source, failure)
    flags = [f"`{as_flag(s)}`" + " (control.py)" * (s in control) for s in workarounds]
    texts["issue.md"] = _issue(info, case, failure, flags, texts["repro.py"])
    written = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    return written | ({SWAPPED_FILE: source.content} if repro.needs_swapped_file(case) else {})


def _issue(info: RunInfo, case: Case, failure: CaseResult, passing: list[str], script: str) -> str:
    symptom = "raises" if failure.status == "error" else "differs from eager training"
    expected = "Graphed and eager training agree bit for bit."
    if failure.cause == FREED_MEMORY:
        symptom, expected = f"writes to {FREED_MEMORY}", "The graphs write only to live tensors."
    blocks = [
        f"# `make_graphed_callables` {symptom} in {markdown(failure.case)}",
        markdown(failure.reason),
    ]
    if lines := tensor_lines(failure, _SHOWN_TENSORS):
        blocks.append(bullets(lines))
    if failure.traceback:
        blocks.append(fenced(failure.traceback))
    blocks += ["## To reproduce", "On a GPU this prints what goes wrong, and exits 1."]
    if repro.needs_swapped_file(case):
        blocks[-1] += (
            f" Put the graph.py of {markdown(case.graph_source)} beside it as `{SWAPPED_FILE}`."
        )
    if info.engine == "cpu":
        blocks[-1] += (
            " The failure was found on emulated graphs: run the script before you file this."
        )
    blocks += [
        fenced(script, "python"),
        "With gradcheck-harness:",
        fenced(rerun_command(failure.case, info.engine), "sh"),
    ]
    blocks += ["## Expected", expected]
    if passing:
        blocks[-1] += " They do with any one of these changes:"
        blocks.append("\n".join(f"- {flag}" for flag in passing))
    facts = [info.engine_note, *(f"{name} {version}" for name, version in info.versions.items())]
    facts.append(f"graph.py: {case.graph_source}, SHA-256 {info.graph_sources[case.graph_source]}")
    facts += [f"{name}={value}" for name, value in info.environment.items()]
    blocks += ["## Environment", bullets(facts)]
    return "\n\n".join(blocks) + "\n"
