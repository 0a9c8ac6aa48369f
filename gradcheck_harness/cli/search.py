"""`gradcheck shrink` and `bisect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.case import Planned
from ..core.errors import UsageError
from ..core.grid import case_grid, plan
from ..core.limits import DEFAULT_TIMEOUT
from ..core.results import ExitCode
from ..core.wording import some_of
from ..process.confirm import BAD
from ..process.pool import Pool
from ..report.folder import OutputFolder
from ..report.text import failure_message
from ..run import describe_run
from ..search import bisect as search
from ..search.investigation import BugReport, as_flag, investigation_of
from ..search.projects import all_projects, project_of
from ..search.shrink import shrink, workarounds
from ..sources.releases import all_releases
from .options import (
    CaseId,
    Device,
    Jobs,
    Out,
    Strict,
    Timeout,
    axis_values,
    with_axis_flags,
)
from .output import say


@with_axis_flags
def shrink_case(
    case: CaseId,
    out: Out = Path("reports/shrunk"),
    device: Device = "auto",
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    strict: Strict = False,
    **axes: Any,
) -> None:
    """Reduce a failing case, list its workarounds, and write a reproducer and issue.md."""
    item = _one_case(case, axis_values(axes))
    original, investigation = item.case, investigation_of(item.case)
    with Pool(device, jobs, timeout) as pool, OutputFolder(out, investigation.file_names) as folder:
        info = describe_run(pool, [item], strict, shrunk_from=case)
        result = pool.results([original])[original]
        report = BugReport({})
        if result.status in BAD:
            say(f"{result.case}: {result.reason}\nShrinking...")
            [(smallest, result)] = shrink(pool, [(original, result)])
            say(f"\n{failure_message(result, info)}\n")
            for_original, for_smallest = workarounds(pool, [original, smallest])
            report = investigation.report(
                pool, info, original, (smallest, result), (for_original, for_smallest)
            )
            flags = "".join(f"\n  {way}" for way in (*map(as_flag, for_original), *report.ways_out))
            say(
                f"Each of these alone makes your case pass:{flags}"
                if flags
                else "No single setting makes your case pass."
            )
            say(report.remark)
        else:
            say(f"There is nothing to shrink: {result.case} is `{result.status}`. {result.reason}")
        folder.remove_added_files()
        summary = folder.record(info.planning([result.case]), [result])
        folder.add_files(report.files)
    say("\n".join(info.notes))
    say(f"Written to {out}: {', '.join([*report.files, 'the reports'])}")
    raise typer.Exit(summary.exit_code)


@with_axis_flags
def bisect(
    case: CaseId,
    checkout: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Search the commits of this checkout of TE or Megatron-LM, and not TE's releases.",
        ),
    ] = None,
    between: Annotated[
        str | None,
        typer.Option("--range", metavar="A..B", help="Search only from release or commit A to B."),
    ] = None,
    errors_are_bad: Annotated[
        bool,
        typer.Option(
            "--errors-are-bad", help="Count a graphed run that raises or hangs as a failure."
        ),
    ] = False,
    every: Annotated[
        bool, typer.Option("--every", help="Run every commit, instead of bisecting a long range.")
    ] = False,
    device: Device = "auto",
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    strict: Strict = False,
    **axes: Any,
) -> None:
    """Find the releases or commits of TE, or the commits of Megatron-LM, on which a case fails.

    By default the case runs on every release of TE, or on the versions that --graph-source or
    --entry lists.
    """
    given = axis_values(axes)
    of_checkout = project_of(str(checkout)) if checkout else None
    listed = (project for project in all_projects() if given.get(project.axis, [])[1:])
    project = of_checkout or next(listed, all_projects()[0])
    chosen = given.get(project.axis, [])
    if chosen or of_checkout:  # Any one version will do here. Having one can imply the workload.
        given[project.axis] = chosen[:1] or [project.read_name(str(checkout))]
    subject = _one_case(case, given).case
    if project.axis not in subject.axes():
        raise UsageError(f"a {subject.workload} runs no {project.title} that could be swapped.")
    [only, *more] = chosen or [subject.value(project.axis)]
    if is_source_itself := not (checkout or more) and Path(only, ".git").exists():
        checkout = Path(only)
    first, last = ("", "") if between is None else search.ends(between)
    with Pool(device, jobs, timeout) as pool:
        if checkout:
            versions = search.commits(checkout, first, last, project.history_paths(pool))
            if is_source_itself and not last:
                versions["the working files"] = str(checkout)
        else:
            versions = {
                v: v for v in search.releases_between(chosen or all_releases(), first, last)
            }
        halve = bool(checkout) and not every and len(versions) > search.MOST_COMMITS_IN_FULL
        spans, looked_at = search.bisect(pool, project, subject, versions, errors_are_bad, halve)
        say(pool.describe().engine_note)
        misfits = [label for label, name in versions.items() if name in pool.sources.misfits]
    for span in spans:
        extent = span.first if span.first == span.last else f"{span.first} to {span.last}"
        say(f"{span.verdict:<11}{extent}" + (f"\n{'':<11}{span.reason}" if span.reason else ""))
    say(search.conclusion(spans), "bold")
    if misfits:
        say(
            f"Of {some_of(misfits)}, only graph.py ran, so a defect in another file is missed "
            f"there. {pool.sources.how_to_run_all(versions[misfits[-1]])}"
        )
    if assumed := len(versions) - looked_at:
        say(
            f"It ran {looked_at} of {len(versions)} commits, by halving. That assumes that between "
            "two commits with one verdict, all have it: a defect that came and went there is "
            "missed. --every runs them all."
        )
    verdicts = {span.verdict for span in spans}
    if "fails" in verdicts:
        raise typer.Exit(ExitCode.FAILED)
    # Without --strict, it is enough that the newest version passes.
    is_certain = verdicts == {"passes"} and not (assumed or misfits)
    passes = is_certain if strict else spans[-1].verdict == "passes"
    raise typer.Exit(ExitCode.VERIFIED if passes else ExitCode.INCONCLUSIVE)


def _one_case(text: str, values: dict[str, list[Any]]) -> Planned:
    planned = plan([case_grid(text).overridden(values)])
    if len(planned) > 1:
        raise UsageError(
            f"the flags make {len(planned)} cases of this one. Give each flag one value."
        )
    return planned[0]
