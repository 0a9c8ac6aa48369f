"""Writing a case as a torchrun command, so that it can be run without the harness."""

import shlex

from .case import MegatronCase
from .jobs.graphs import without_graphs
from .jobs.job import Job

_NEEDS_GRAPH_PY = (
    "# It needs graph_under_test.py in place of TE's pytorch/graph.py (--graph-source)."
)


def command_lines(job: Job, ranks: int, entry: str) -> list[str]:
    """Return the shell lines that export the job's variables and start it with torchrun."""
    launcher = f"torchrun --nproc-per-node {ranks} {shlex.quote(entry or 'pretrain_gpt.py')}"
    variables = Job(environment=job.environment).parts().values()
    *flags, last = Job(job.flags).parts().values()
    exports = [f"export {variable}" for variable in variables]
    return [*exports, f"{launcher} \\", *(f"  {flag} \\" for flag in flags), f"  {last}"]


def launch_script(case: MegatronCase) -> str:
    """Return the text of repro.sh, a bash script for the case's graphed run."""
    job = case.job
    eager = without_graphs(job.flags)
    graphing = " ".join(flag for flag in job.flags if flag not in eager)
    lines = [
        "#!/bin/bash",
        "# The graphed run, for a checkout of Megatron-LM and a GPU per rank.",
        f"# The eager run is the same without {graphing}.",
        "# To compare the two on one GPU, give this file to `gradcheck megatron`.",
        *([_NEEDS_GRAPH_PY] if case.graph_source != "installed" else []),
        *command_lines(job, case.processes, case.entry),
    ]
    return "\n".join(lines) + "\n"
