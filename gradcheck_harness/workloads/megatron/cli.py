"""`gradcheck megatron`."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ...cli.options import Device, Out, StepTimeout, Strict
from ...cli.output import ProgressBar, conclude, say
from ...core.case import Planned
from ...core.config import read_flags
from ...core.errors import UsageError
from ...core.failure import TimeOut
from ...core.grid import Grid, plan
from ...core.limits import DEFAULT_TIMEOUT, MAX_RANKS, USUAL_RANKS
from ...core.redaction import redacted, remember, secrets_in
from ...core.results import ExitCode, RunInfo
from ...core.workload import fails_alike
from ...devices.machine import visible_gpus
from ...process.pool import Pool
from ...report.folder import OutputFolder
from ...report.summary import Summary
from ...run import run_plan, uninterrupted
from .case import MegatronCase
from .investigation import MegatronInvestigation, answer, fewest_flags, job_report, ways_out
from .jobs.fit import USUAL_STEPS, Plan, fit
from .jobs.read import read_arguments
from .plan import changes, headline, plan_text


def megatron(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE] [-- FLAGS...]",
            help="A launch script, a YAML config or a log. Megatron flags after -- override "
            "those in the file.",
        ),
    ] = None,
    entry: Annotated[
        str | None,
        typer.Option(
            metavar="FILE.py", help="Run this pretrain_gpt.py of a Megatron checkout or fork."
        ),
    ] = None,
    graph_source: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE", help="The graph.py to test: a TE release, a file or a checkout."
        ),
    ] = None,
    ranks: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=MAX_RANKS,
            help="The most ranks to use. By default each kind of parallelism gets two, up to "
            f"{USUAL_RANKS} ranks in all.",
        ),
    ] = None,
    steps: Annotated[str, typer.Option(metavar="N", help="Training steps.")] = str(USUAL_STEPS),
    only_plan: Annotated[
        bool,
        typer.Option(
            "--plan", help="Only print the fitted job. This needs neither a GPU nor Megatron."
        ),
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="With --plan, print the plan as JSON.")
    ] = False,
    search: Annotated[
        bool, typer.Option(help="After a failure, find the flags that cause it.")
    ] = True,
    device: Device = "auto",
    timeout: StepTimeout = DEFAULT_TIMEOUT,
    out: Out = Path("reports/megatron"),
    strict: Strict = False,
) -> None:
    """Fit a Megatron job to one GPU, train it with graphs and without, and compare every step.

    The file is read and never run. The job gets mock data, and loads and saves nothing.

    Example: gradcheck megatron train.sh -- --num-layers 32
    """
    if as_json and not only_plan:
        raise UsageError("--json applies only to the plan. Add --plan, or read the run's run.json.")
    texts = {"entry": entry, "graph_source": graph_source, "steps": steps}
    axes = read_flags({name: text for name, text in texts.items() if text is not None})
    if several := [name for name, values in axes.items() if values[1:]]:
        raise UsageError(f"{several[0]} has several values. Give one, or sweep with `verify`.")
    try:
        job = read_arguments(words or [], os.environ)
    except ModuleNotFoundError as error:  # In a clone, `make` installs only what its target needs.
        raise UsageError(
            f"reading this file needs {error.name}. Run `pip install pyyaml tree-sitter "
            "tree-sitter-bash charset-normalizer`."
        ) from None
    remember(secrets_in(job.flags.words(), job.environment))
    fitted = fit(job, ranks, axes["steps"][0], entry or "")
    [item] = plan([Grid(axes | {name: [value] for name, value in fitted.axes().items()})])
    assert isinstance(item.case, MegatronCase)
    if reason := item.case.why_refused():
        raise UsageError(f"{reason}.")
    if "graph_source" in item.ignored:
        raise UsageError(
            "this job's graphs are Megatron's own, and call no graph.py. Remove --graph-source, or "
            "end the command with `-- --cuda-graph-impl transformer_engine`."
        )
    if only_plan:
        if as_json:
            print(json.dumps(redacted(fitted.to_json()), indent=2))
        else:
            print(plan_text(fitted, entry or ""))
        raise typer.Exit(ExitCode.INCONCLUSIVE if strict and fitted.job.unchecked else 0)

    with Pool(device, None, timeout) as pool:
        if device.lower() != "cpu" and not visible_gpus() and pool.prepare([]).engine == "cpu":
            raise UsageError(
                "Megatron needs an NVIDIA GPU, and none is visible. --plan shows the fitted job "
                "without one."
            )
        summary = _check(pool, item, fitted, out, strict, timeout)
        failure = summary.troubles[0].failure if summary.troubles else None
        if search and failure and failure.concerns_graphs and not isinstance(failure, TimeOut):
            with suppress(KeyboardInterrupt):  # The verdict is already in the reports.
                summary = _search(pool, item.case, out)
    conclude(summary, out)


def _check(
    pool: Pool, item: Planned, fitted: Plan, out: Path, strict: bool, timeout: float
) -> Summary:
    def amend(info: RunInfo) -> RunInfo:
        remarks = [*info.remarks, *changes(fitted), *fitted.job.remarks, headline(fitted)]
        return replace(info, remarks=remarks, unchecked_flags=fitted.job.unchecked)

    with OutputFolder(out, MegatronInvestigation.file_names) as folder:
        folder.remove_added_files()
    say(headline(fitted))
    with ProgressBar() as progress:
        return run_plan(
            [item],
            pool,
            out,
            strict=strict,
            progress=progress,
            settings={"timeout": timeout},
            amend=amend,
        )


def _search(pool: Pool, case: MegatronCase, out: Path) -> Summary:
    with OutputFolder(out) as folder:
        info, [result] = folder.journal.info(), folder.journal.results()
        say(f"{result.reason}\nLooking for the flags that cause it. Ctrl-C skips this.")
        smallest = fewest_flags(pool, case, result, lambda n: say(f"  {n} flags are left", "dim"))
        # The search did not confirm its failures, so confirm the one that goes into the report.
        shown = pool.results([smallest])[smallest] if smallest != case else result
        if not fails_alike(shown, result):
            smallest, shown = case, result
        found = answer(smallest, ways_out(pool, case, smallest))
        files = job_report(pool, info, smallest, shown, found)
        with uninterrupted(discard=True):
            folder.add_files(files)
            reason = f"{result.reason.rstrip('.')}. {found} That job is in repro.sh."
            return folder.record(info, [replace(result, reason=reason)])
