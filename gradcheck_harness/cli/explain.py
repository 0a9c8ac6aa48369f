"""`gradcheck shrink`, `bisect` and `hunt`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..cases.case import AXES, Case
from ..cases.config import read_config
from ..cases.grid import Planned, case_grid, plan
from ..cases.limits import DEFAULT_TIMEOUT
from ..errors import UsageError
from ..results import ExitCode, exit_code
from .options import CaseId, Device, Jobs, Out, Timeout, axis_values, with_axis_flags

if TYPE_CHECKING:
    from ..explain.hunt import Group

_PACKAGE = Path(__file__).parents[1]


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
    from ..explain import bug_report
    from ..explain.shrink import shrink as shrink_all
    from ..explain.shrink import workarounds
    from ..report.text import failure_message
    from ..sweep.confirm import BAD
    from ..sweep.folder import OutputFolder
    from ..sweep.pool import Pool
    from ..sweep.run import describe_run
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
            flags = "".join(f"\n  {flag}" for flag in workarounds(pool, original))
            say(
                f"Each of these alone makes your case pass:{flags}"
                if flags
                else "No single setting makes your case pass."
            )
            files = bug_report.files(pool, info, smallest, result)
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
    from ..engines.releases import all_releases
    from ..explain import bisect as search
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
    raise typer.Exit(exit_code(["pass"] if "passes" in verdicts else [], complete=True))


@with_axis_flags
def hunt(
    seconds: Annotated[float, typer.Option(metavar="N", help="How long to draw cases.")] = 60,
    seed: Annotated[int, typer.Option(metavar="N", help="Seed of the draws.")] = 0,
    known: Annotated[
        str | None,
        typer.Option(metavar="FILE|none", help="A config of known defects; else the shipped one."),
    ] = None,
    out: Out = Path("reports/hunt"),
    device: Device = "auto",
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    **axes: Any,
) -> None:
    """Draw random legal cases for a time, shrink what fails, and group it by cause."""
    from ..explain import bug_report
    from ..explain.draw import random_cases
    from ..explain.hunt import Hunt
    from ..report.text import fenced
    from ..sweep.folder import OutputFolder
    from ..sweep.pool import Pool
    from ..sweep.run import describe_run
    from .output import ProgressBar, say

    if not 0 < seconds < float("inf"):
        raise UsageError(f"--seconds is {seconds:g}. Give a time above 0.")
    fixed = axis_values(axes)
    first = next(random_cases(seed, fixed))
    sources = fixed.get("graph_source", [first.graph_source])
    listed = _known_defects(known, sources)
    named = [
        replace(first, graph_source=s, model=m)
        for s in sources
        for m in fixed.get("model", [first.model])
    ]
    with Pool(device, jobs, timeout) as pool, OutputFolder(out) as folder:
        folder.check_room(["hunt.md"])
        search = Hunt(pool, random_cases(seed, fixed), listed)
        with ProgressBar() as progress:
            to_load = [*map(Planned, named), *listed]
            info = replace(describe_run(pool, to_load, seconds=seconds, seed=seed), planned=0)
            folder.remove_added_files()
            folder.start(replace(info, planned=10**9))  # incomplete, should the hunt be killed
            progress.started(info, 0)
            count, interrupted = 0, True
            with suppress(KeyboardInterrupt):
                for count, result in enumerate(search.run(seconds), 1):
                    folder.journal.append(replace(result, position=count))
                    progress.finished(result)
                interrupted = False
        folder.journal.resume(replace(info, planned=count + interrupted))
        summary = folder.finish()
        groups = sorted(search.groups, key=lambda group: (bool(group.known), not group.shrunk))
        text = "\n".join(
            [
                *(_describe(g, n, info.engine) for n, g in enumerate(groups, 1)),
                _tally(groups, count),
            ]
        )
        folder.add_files({"hunt.md": f"# Hunt\n\n{info.engine_note}\n\n{fenced(text)}\n".encode()})
        say(f"{text}\n{info.engine_note}\nReports: {out}")
        for number, group in enumerate(groups, 1):
            if group.shrunk and not group.known and not interrupted:
                files = bug_report.files(pool, info, group.case, group.result)
                folder.add_files({f"group-{number}/{name}": data for name, data in files.items()})
    raise typer.Exit(summary.exit_code)


def _one_case(text: str, axes: dict[str, Any]) -> Case:
    planned = plan([case_grid(text).overridden(axis_values(axes))])
    if len(planned) > 1:
        raise UsageError(f"the flags make {len(planned)} cases of this one. Give each one value.")
    return planned[0].case


def _known_defects(known: str | None, sources: list[str]) -> list[Planned]:
    """Return the listed failures, moved to the sources under test."""
    if known is not None and known.lower() == "none":
        return []
    shipped = [_PACKAGE / "known-defects.toml", _PACKAGE.parent / "configs/known-defects.toml"]
    path = Path(known) if known else next(filter(Path.exists, shipped), shipped[0])
    return [
        replace(item, case=replace(item.case, graph_source=source))
        for item in plan(read_config(path))
        for source in sources
        if item.expected
    ]


def _describe(group: "Group", number: int, engine: str) -> str:
    from ..explain.hunt import trigger
    from ..report.text import failure_message

    standing = (
        f"known: {group.known}" if group.known else "NEW" if group.shrunk else "not shrunk in time"
    )
    needs = ", ".join(f"{k} = {AXES[k].kind.write(v)}" for k, v in trigger(group.case).items())
    lines = [f"Group {number}, {group.members} drawn: {standing}"]
    lines += [f"Needs: {needs or 'no special setting'}"] if group.shrunk else []
    return "\n".join([*lines, failure_message(group.result, engine, most=2), ""])


def _tally(groups: list["Group"], cases: int) -> str:
    known = sum(bool(group.known) for group in groups)
    return f"{cases} cases ran. Groups of failures: {len(groups) - known} new, {known} known."
