"""`gradcheck hunt`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ....cli.options import (
    Device,
    Jobs,
    Out,
    Strict,
    Timeout,
    axis_values,
    with_axis_flags,
)
from ....cli.output import ProgressBar, say
from ....core.case import Planned
from ....core.catalog import all_axes
from ....core.config import load_plan, shipped_config
from ....core.errors import UsageError
from ....core.interrupts import uninterrupted
from ....core.limits import DEFAULT_TIMEOUT
from ....core.results import RunInfo
from ....process.pool import Pool
from ....report.folder import OutputFolder
from ....report.text import failure_message, fenced
from ....run import describe_run
from ..investigation import bug_report
from .draw import random_cases
from .search import Group, Hunt, trigger

_UNFINISHED = "the rest of the hunt"
"""A placeholder among the planned cases, so that the report of a killed hunt is incomplete."""


@with_axis_flags
def hunt(
    seconds: Annotated[
        float, typer.Option(metavar="N", help="How long to keep drawing cases.")
    ] = 60,
    seed: Annotated[int, typer.Option(metavar="N", help="The seed for drawing cases.")] = 0,
    known: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|none",
            help="A config whose expected failures count as known. Default: the shipped "
            "known-defects.toml.",
        ),
    ] = None,
    out: Out = Path("reports/hunt"),
    device: Device = "auto",
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    strict: Strict = False,
    **axes: Any,
) -> None:
    """Check random stacks for a given time, shrink the failures, and group them by cause.

    An axis flag limits that axis to the given values.
    """
    if not 0 < seconds < float("inf"):
        raise UsageError(f"--seconds is {seconds:g}. Give a time above 0.")
    fixed, listed = axis_values(axes), _known_defects(known)
    with Pool(device, jobs, timeout) as pool, OutputFolder(out, ["hunt.md"]) as folder:
        search = Hunt(pool, random_cases(seed, fixed), listed)
        info = describe_run(pool, _one_of_each_file(fixed), strict, seconds=seconds, seed=seed)
        folder.remove_added_files()
        folder.start(info.planning([_UNFINISHED]))
        count, interrupted = 0, True
        with ProgressBar() as progress, suppress(KeyboardInterrupt):
            progress.started(info.planning([]), 0)
            pool.scheduler.on_step = progress.stepped
            for count, result in enumerate(search.run(seconds), 1):
                folder.journal.append(replace(result, position=count))
                progress.finished(result)
            interrupted = False
        with uninterrupted(discard=True):
            known_cases = {result.case: result for result in search.failures() if result.expected}
            ran = [result.case for result in folder.journal.results()]
            results = (
                replace(known_cases.get(result.case, result), position=result.position)
                for result in folder.journal.results()
            )
            summary = folder.record(
                info.planning([*ran, _UNFINISHED] if interrupted else ran), results
            )
            groups = sorted(search.groups, key=lambda group: (bool(group.known), not group.shrunk))
            text = _describe(groups, count, info)
            folder.add_files(
                {"hunt.md": f"# Hunt\n\n{info.engine_note}\n\n{fenced(text)}\n".encode()}
            )
        say("\n".join([text, *info.notes, f"Reports: {out}"]))
        for number, group in enumerate(groups, 1):
            if group.shrunk and not group.known and not interrupted:
                files = bug_report(pool, info, group.case, group.result, group.escapes).files
                folder.add_files({f"group-{number}/{name}": data for name, data in files.items()})
    raise typer.Exit(summary.exit_code)


def _one_of_each_file(fixed: dict[str, list[Any]]) -> list[Planned]:
    """Return cases that name every graph source and model of the hunt, to load them early."""
    case = next(random_cases(0, fixed))
    return [
        Planned(replace(case, graph_source=source, model=model))
        for source in fixed.get("graph_source", [case.graph_source])
        for model in fixed.get("model", [case.model])
    ]


def _known_defects(known: str | None) -> list[Planned]:
    if known is not None and known.lower() == "none":
        return []
    path = Path(known) if known else shipped_config("known-defects")
    return [item for item in load_plan(path, {}) if item.expected]


def _describe(groups: list[Group], cases: int, info: RunInfo) -> str:
    lines = []
    for number, group in enumerate(groups, 1):
        standing = "NEW" if group.shrunk else "not shrunk in time"
        lines.append(
            f"Group {number}, {len(group.members)} drawn: "
            + (f"known: {group.known}" if group.known else standing)
        )
        if group.shrunk:
            needs = [f"{k} = {all_axes()[k].kind.write(v)}" for k, v in trigger(group.case).items()]
            lines.append(f"Needs: {', '.join(needs) or 'no special setting'}")
        lines += [failure_message(group.result, info, most=2), ""]
    known = sum(bool(group.known) for group in groups)
    tally = f"{cases} cases ran. Groups of failures: {len(groups) - known} new, {known} known."
    return "\n".join([*lines, tally])
