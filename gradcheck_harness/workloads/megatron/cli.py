"""`gradcheck megatron`."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ...cli.options import Device, Out, StepTimeout, Strict
from ...cli.output import ProgressBar, conclude, say, show_failures
from ...core.case import Planned
from ...core.config import read_flags
from ...core.errors import UsageError
from ...core.grid import Grid, plan
from ...core.limits import DEFAULT_TIMEOUT, MAX_RANKS, USUAL_RANKS
from ...core.redaction import redacted, remember, secrets_in
from ...core.results import ExitCode, RunInfo
from ...process.pool import Pool
from ...report.folder import OutputFolder
from ...report.summary import Summary
from ...run import run_plan
from .case import MegatronCase
from .follow_up import follow_up
from .investigation import MegatronInvestigation
from .jobs.fit import USUAL_STEPS, Plan, fit
from .jobs.job import Job
from .jobs.options import Table, release, using
from .jobs.read import read_arguments
from .jobs.values import NotOffered
from .plan import changes, headline, plan_text
from .releases import is_installed


def megatron(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE] [-- FLAGS...]",
            help="A launch script, a YAML config or a log. Megatron flags after -- override "
            "those in the file.",
        ),
    ] = None,
    arguments: Annotated[
        list[str] | None,
        typer.Option(
            "--arg", metavar="VALUE", help="The launch script's $1. Repeat it for $2 and so on."
        ),
    ] = None,
    world_size: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="How many ranks the real job has, if the file does not tell."
        ),
    ] = None,
    entry: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Run this training script of a Megatron checkout or fork, or the usual script of "
            "this checkout or CHECKOUT@REVISION.",
        ),
    ] = None,
    graph_source: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="The TE to test: a release, a graph.py, a checkout or an environment.",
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
            "--plan",
            help="Only print the fitted job. This works without a GPU and without Megatron.",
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
    """Fit a Megatron job to one GPU, train it and a plain version of it, and compare every step.

    The file is read and never run. The job gets mock data, and loads and saves nothing.

    Example: gradcheck megatron train.sh -- --num-layers 32
    """
    if as_json and not only_plan:
        raise UsageError("--json applies only to the plan. Add --plan, or read the run's run.json.")
    texts = {"entry": entry, "graph_source": graph_source, "steps": steps}
    axes = read_flags({name: text for name, text in texts.items() if text is not None})
    if several := [name for name, values in axes.items() if values[1:]]:
        raise UsageError(f"{several[0]} has several values. Give one, or sweep with `verify`.")
    entry = axes["entry"][0] if entry else ""

    def plan_job() -> Plan:
        job = _read(words or [], arguments or [])
        if world_size:
            job.world_size, job.unknown_ranks = world_size, ""
        return fit(job, ranks, axes["steps"][0], entry)

    with Pool(device, None, timeout) as pool:
        table, remarks = _own_table(pool, plan_job, entry, only_plan, device)
        with using(table):
            fitted = plan_job()
            fitted.job.remarks += remarks
            item = _planned(axes, fitted)
            if only_plan:
                text = json.dumps(redacted(fitted.to_json()), indent=2)
                print(text if as_json else plan_text(fitted, entry))
                raise typer.Exit(ExitCode.INCONCLUSIVE if strict and fitted.job.unchecked else 0)
            summary = _check(pool, item, fitted, out, strict, timeout)
            show_failures(summary)
            if summary.troubles:
                with suppress(KeyboardInterrupt):  # The verdict is already in the reports.
                    summary = follow_up(pool, item.case, out, search, say) or summary
    conclude(summary, out, has_shown_failures=True)


def _read(words: list[str], arguments: list[str]) -> Job:
    try:
        job = read_arguments(words, os.environ, arguments)
    except ModuleNotFoundError as error:  # In a clone, `make` installs only what its target needs.
        raise UsageError(
            f"reading this file needs {error.name}. Run `pip install pyyaml charset-normalizer`."
        ) from None
    remember(secrets_in(job.flags.words(), job.environment))
    return job


def _own_table(
    pool: Pool, plan_job: Callable[[], Plan], entry: str, only_plan: bool, device: str
) -> tuple[Table | None, list[str]]:
    """Return the flags that the user's Megatron offers, and any remark on them.

    A plan falls back on the stored table, for which this returns None.
    """
    if only_plan and not (entry or is_installed()):
        return None, []
    # A first plan, by the stored table, finds most mistakes before the slow imports, and gives the
    # variables that those imports need.
    try:
        variables = plan_job().job.environment
    except UsageError as error:
        if not (entry or isinstance(error, NotOffered)):  # Their own parser may still accept it.
            raise
        variables = {}
    case = MegatronCase(
        workload="megatron",
        graph_impl="local",
        entry=entry,
        megatron_flags=str(Job(environment=variables)),
    )
    needs_gpu = not only_plan and device.lower() != "cpu"
    try:
        if pool.prepare([case]).engine == "cpu" and needs_gpu:
            raise UsageError(
                "Megatron needs an NVIDIA GPU, and none is visible. --plan shows the fitted job "
                "without one."
            )
        return (pool.inspect(case) if entry or is_installed() else None), []
    except UsageError as error:
        if not only_plan:
            raise
        return None, [f"The plan follows the flags of {release()}, and not your own: {error}"]


def _planned(axes: dict[str, Any], fitted: Plan) -> Planned:
    """Return the case for a fitted job and the values of the command's options."""
    [item] = plan([Grid(axes | {name: [value] for name, value in fitted.axes().items()})])
    if reason := item.case.why_refused():
        raise UsageError(f"{reason}.")
    if "graph_source" in item.ignored:
        raise UsageError(
            "this job's graphs are Megatron's own, and call no graph.py. Remove --graph-source, or "
            "end the command with `-- --cuda-graph-impl transformer_engine`."
        )
    return item


def _check(
    pool: Pool, item: Planned, fitted: Plan, out: Path, strict: bool, timeout: float
) -> Summary:
    def amend(info: RunInfo) -> RunInfo:
        remarks = [*info.remarks, *changes(fitted), *fitted.job.remarks, headline(fitted)]
        versions = info.versions | {"megatron": release().removeprefix("megatron-core ")}
        return replace(
            info, remarks=remarks, unchecked_flags=fitted.job.unchecked, versions=versions
        )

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
            name_defects=False,
        )
