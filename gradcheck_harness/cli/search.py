"""`gradcheck shrink` and `bisect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..cases.case import Case
from ..cases.grid import Planned, case_grid, plan
from ..cases.limits import DEFAULT_TIMEOUT
from ..errors import UsageError
from ..judge.results import ExitCode
from .options import CaseId, Device, Jobs, Out, Timeout, axis_values, with_axis_flags


@with_axis_flags
def shrink(
    case: CaseId,
    out: Out = Path("reports/shrunk"),
    device: Device = "auto",
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    **axes: Any,
) -> None:
    """Reduce a failing case, list its workarounds, and write repro.py and issue.md."""
    from ..report.folder import OutputFolder
    from ..report.text import failure_message
    from ..run import describe_run
    from ..search import bug_report
    from ..search.neighbours import as_flag
    from ..search.shrink import shrink as shrink_all
    from ..search.shrink import workarounds
    from ..sweep.confirm import BAD
    from ..sweep.pool import Pool
    from .output import say

    original = _one_case(case, axes)
    with Pool(device, jobs, timeout) as pool, OutputFolder(out) as folder:
        folder.check_room(bug_report.FILES)
        info = describe_run(pool, [Planned(original)], shrunk_from=case)
        result, files = pool.results([original])[original], {}
        if result.status in BAD:
            say(f"{result.case}: {result.reason}\nShrinking...")
            [(smallest, result)] = shrink_all(pool, [(original, result)])
            say(f"\n{failure_message(result, info.engine)}\n")
            for_original, for_smallest = workarounds(pool, [original, smallest])
            flags = "".join(f"\n  {as_flag(setting)}" for setting in for_original)
            say(
                f"Each of these alone makes your case pass:{flags}"
                if flags
                else "No single setting makes your case pass."
            )
            files = bug_report.files(pool, info, smallest, result, for_smallest)
        else:
            say(f"There is nothing to shrink: {result.case} is `{result.status}`. {result.reason}")
        folder.remove_added_files()
        summary = folder.record(info, [result])
        folder.add_files(files)
    say(f"{info.engine_note}\nWritten to {out}: {', '.join([*files, 'the reports'])}")
    raise typer.Exit(summary.exit_code)


@with_axis_flags
def bisect(
    case: CaseId,
    checkout: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Search this TE checkout's commits instead.")
    ] = None,
    device: Device = "auto",
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    **axes: Any,
) -> None:
    """Run a case over TE's releases, or those of --graph-source, and name the failing ranges."""
    from ..search import bisect as search
    from ..sources.releases import all_releases
    from ..sweep.pool import Pool
    from .output import say

    chosen = axis_values({"graph_source": axes.pop("graph_source")}).get("graph_source", [])
    subject = _one_case(case, axes)
    if not checkout and len(names := chosen or [subject.graph_source]) == 1:
        checkout = Path(names[0]) if Path(names[0], ".git").exists() else None
    with Pool(device, jobs, timeout) as pool:
        versions = (
            search.commits(checkout) if checkout else {v: v for v in chosen or all_releases()}
        )
        spans = search.bisect(pool, subject, versions)
        say(pool.prepare([]).engine_note)
    for span in spans:
        extent = span.first if span.first == span.last else f"{span.first} to {span.last}"
        say(f"{span.verdict:<11}{extent}" + (f"\n{'':<11}{span.reason}" if span.reason else ""))
    say(search.conclusion(spans), "bold")
    verdicts = {span.verdict for span in spans}
    if "fails" in verdicts:
        raise typer.Exit(ExitCode.FAILED)
    raise typer.Exit(ExitCode.VERIFIED if "passes" in verdicts else ExitCode.INCONCLUSIVE)


def _one_case(text: str, axes: dict[str, Any]) -> Case:
    planned = plan([case_grid(text).overridden(axis_values(axes))])
    if len(planned) > 1:
        raise UsageError(f"the flags make {len(planned)} cases of this one. Give each one value.")
    return planned[0].case
