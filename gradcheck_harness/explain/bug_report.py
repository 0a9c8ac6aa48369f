"""The files that make a shrunk case a report that upstream can act on."""

from ..cases.case import Case
from ..report.text import fenced, markdown, rerun_command, tensor_lines
from ..results import CaseResult, RunInfo
from ..sweep.pool import Pool
from . import repro
from .repro import SWAPPED_FILE
from .shrink import workarounds

FILES = ("repro.py", "control.py", "issue.md", SWAPPED_FILE)
_SHOWN_TENSORS = 8


def files(pool: Pool, info: RunInfo, case: Case, failure: CaseResult) -> dict[str, bytes]:
    """Return the files by name. `control.py` is the same script with one setting that passes."""
    source = pool.source(case.graph_source)
    passing = workarounds(pool, case)
    texts = {"repro.py": repro.script(case, source, failure)}
    # A feature turned off says more than a pipeline made smaller, and those are listed first.
    controls = [flag for flag, other in passing.items() if other.graph_source == source.name]
    if controls:
        texts["control.py"] = repro.script(passing[controls[-1]], source, failure)
    texts["issue.md"] = _issue(info, case, failure, list(passing), controls[-1:], texts["repro.py"])
    written = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
    return written | ({SWAPPED_FILE: source.content} if repro.needs_swapped_file(source) else {})


def _issue(
    info: RunInfo,
    case: Case,
    failure: CaseResult,
    passing: list[str],
    control: list[str],
    script: str,
) -> str:
    symptom = "raises" if failure.status == "error" else "differs from eager training"
    blocks = [
        f"# `make_graphed_callables` {symptom} in {markdown(failure.case)}",
        markdown(failure.reason),
    ]
    if lines := tensor_lines(failure, _SHOWN_TENSORS):
        blocks.append("\n".join(f"- {markdown(line)}" for line in lines))
    if failure.traceback:
        blocks.append(fenced(failure.traceback))
    blocks += ["## To reproduce", "On a GPU this prints each tensor that differs, and exits 1."]
    if case.graph_source not in ("installed", "torch"):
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
    blocks += ["## Expected", "Graphed and eager training agree bit for bit."]
    if passing:
        blocks[-1] += " They do with any one of these changes:"
        marked = [f"- `{flag}`" + (" (control.py)" if flag in control else "") for flag in passing]
        blocks.append("\n".join(marked))
    facts = [info.engine_note, *(f"{name} {version}" for name, version in info.versions.items())]
    facts.append(f"graph.py: {case.graph_source}, SHA-256 {info.graph_sources[case.graph_source]}")
    facts += [f"{name}={value}" for name, value in info.environment.items()]
    blocks += ["## Environment", "\n".join(f"- {markdown(fact)}" for fact in facts)]
    return "\n\n".join(blocks) + "\n"
