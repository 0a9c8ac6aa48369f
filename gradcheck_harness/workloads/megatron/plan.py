"""Describing a fitted job: its torchrun command, and how it differs from the user's job."""

import re
import shlex

from ...core.redaction import redact
from ...core.wording import counted
from ...report.text import printable
from .case import MegatronCase
from .jobs.fit import Plan
from .jobs.graphs import impl_of
from .jobs.hybrid import usual_script
from .jobs.job import Job
from .jobs.names import GLOBAL_BATCH, LAYERS, MICRO_BATCH
from .jobs.plain import describe_reference, is_compared_in_two_stages, plain_flags
from .jobs.sizes import DATA
from .trees import is_script

_LONGEST_VALUE = 60
_NEEDS_OTHER_TE = (
    "# It needs the TE of --graph-source. Any graph_under_test.py here is its pytorch/graph.py."
)


def headline(plan: Plan) -> str:
    """Return one sentence on the fitted job's ranks, layers, microbatches and graphs."""
    flags = plan.job.flags
    sizes = [
        f"{re.sub('^--|(-model)?-parallel-size', '', kind)} {size}"
        for kind, size in plan.sizes.items()
        if size > 1
    ]
    kinds = f" ({', '.join(sizes)})" if sizes else ""
    microbatches = flags.number(GLOBAL_BATCH) // flags.number(MICRO_BATCH) // plan.sizes[DATA]
    return (
        f"Fitted to {counted(plan.ranks, 'rank')}{kinds}, {counted(flags.number(LAYERS), 'layer')} "
        f"and {microbatches} microbatch{'es' if microbatches > 1 else ''}, "
        f"with {impl_of(flags)} graphs."
    )


def changes(plan: Plan) -> list[str]:
    """Return a line each for the settings that fitting changed, dropped and added."""
    return [f"{title}: {', '.join(items)}." for title, items in _grouped(plan).items()]


def _grouped(plan: Plan) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {"Changed": [], "Dropped": [], "Added": []}
    for name, (old, new) in plan.changed.items():
        if old is None:
            groups["Added"].append(
                name if new is True else f"{name}{' ' if name[0] == '-' else '='}{_short(new)}"
            )
        elif new is None:
            groups["Dropped"] += [] if name in plan.job.unchecked else [name]
        else:
            groups["Changed"].append(f"{name} {_short(old)} → {_short(new)}")
    return {title: items for title, items in groups.items() if items}


def plan_text(plan: Plan, entry: str) -> str:
    """Return what `--plan` prints: the command, the changes, the gaps and the headline."""
    listed = [
        line
        for title, items in _grouped(plan).items()
        for line in (f"{title}:", *(f"  {item}" for item in items))
    ]
    unchecked = [f"  {name}: {why}" for name, why in plan.job.unchecked.items()]
    reference = describe_reference(plan.job.flags)
    blocks = [
        ["The graphed run:", *_command_lines(plan.job, plan.ranks, entry)],
        [reference] if reference else [],
        listed,
        ["Not checked:", *unchecked] if unchecked else [],
        [*plan.job.remarks, headline(plan)],
    ]
    return printable("\n\n".join("\n".join(block) for block in blocks if block))


def _command_lines(job: Job, ranks: int, entry: str) -> list[str]:
    """Return the shell lines that export the job's variables and start it with torchrun."""
    script = entry if is_script(entry) else usual_script(job.flags)
    launcher = f"torchrun --nproc-per-node {ranks} {shlex.quote(script)}"
    variables = Job(environment=job.environment).parts().values()
    *flags, last = Job(job.flags).parts().values()
    exports = [f"export {variable}" for variable in variables]
    return [*exports, f"{launcher} \\", *(f"  {flag} \\" for flag in flags), f"  {last}"]


def launch_script(case: MegatronCase) -> str:
    """Return the text of repro.sh, a bash script for the case's graphed run."""
    job = case.job
    eager = plain_flags(job.flags)
    graphing = " ".join(flag for flag in job.flags if flag not in eager)
    comparison = f"It is compared with the same job without {graphing}."
    if is_compared_in_two_stages(job.flags):
        comparison = describe_reference(job.flags)
    lines = [
        "#!/bin/bash",
        "# The graphed run, for a checkout of Megatron-LM and a GPU per rank.",
        f"# {comparison}",
        "# To compare the two on one GPU, give this file to `gradcheck megatron`.",
        *([_NEEDS_OTHER_TE] if case.graph_source != "installed" else []),
        *([f"# Run it in {case.tree!r} (--entry)."] if case.tree else []),
        *_command_lines(job, case.processes, case.entry),
    ]
    return "\n".join(lines) + "\n"


def _short(value: object) -> str:
    text = redact(str(value))  # Redact first: a truncated secret would not be recognised.
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 1]}…"
