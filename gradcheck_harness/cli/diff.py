"""`gradcheck diff`."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.case import Case, Planned
from ..core.config import shipped_config
from ..core.errors import UsageError
from ..core.ids import case_id
from ..core.interrupts import uninterrupted
from ..core.limits import DEFAULT_TIMEOUT
from ..core.results import RunInfo
from ..process.pool import Pool
from ..report import comment
from ..report.changes import Comparison
from ..report.folder import OutputFolder
from ..run import describe_run
from ..search.diff import DiffRun
from ..search.projects import Project, all_projects, project_of
from .options import (
    Device,
    Jobs,
    Out,
    Strict,
    Timeout,
    axis_values,
    with_axis_flags,
)
from .output import ProgressBar, say
from .sides import read_sides

_SIDES = ("base", "head")
"""The folders for the reports of each side."""


@with_axis_flags
def diff(
    base: Annotated[
        str,
        typer.Argument(
            help="The code before the change: a folder or CHECKOUT@REVISION of TE or Megatron-LM, "
            "an environment with TE installed, or a release or a graph.py of TE."
        ),
    ],
    head: Annotated[str, typer.Argument(help="The code after the change.")],
    config: Annotated[
        Path | None,
        typer.Argument(help="A TOML file of grids. Default: the shipped cases for the project."),
    ] = None,
    checkout: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Read BASE and HEAD as commits of this checkout."),
    ] = None,
    known_defects: Annotated[
        bool | None,
        typer.Option(
            "--known-defects/--no-known-defects",
            help="Also run the cases of the known defects. Default: unless you choose the cases.",
            show_default=False,
        ),
    ] = None,
    device: Device = "auto",
    out: Out = Path("reports/diff"),
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    strict: Strict = False,
    **axes: Any,
) -> None:
    """Show what a change to TE or Megatron broke and fixed, and which changed lines never ran.

    With axis flags and no config, the cases are those of verify's 27-case grid, with the flags
    applied to it.

    Example: gradcheck diff --checkout TransformerEngine main my-branch
    """
    base, head, remarks = read_sides(base, head, checkout)
    project = _common_project([base, head])
    base, head = map(project.read_name, (base, head))
    _require_apart(out, base, head)
    with Pool(device, jobs, timeout) as pool, OutputFolder(out, comment.FILES) as folder:
        cases, optional = _cases(pool, project, head, config, axis_values(axes), known_defects)
        both = [Planned(project.on(case, name)) for name in (base, head) for case in cases]
        # The comparison has gaps of its own, which concern only what differs between the sides.
        run = describe_run(pool, both, strict, timeout=timeout)
        run = replace(run, unchecked=[], not_checked=[], remarks=remarks)
        diff_run = DiffRun(pool, project, cases, base, head)
        for name in pool.sources.misfits:
            say(f"Only the graph.py of {name} will run. {pool.sources.how_to_run_all(name)}")
        with OutputFolder(out / _SIDES[0]) as before, OutputFolder(out / _SIDES[1]) as after:
            folder.remove_added_files()
            sides = (before, base), (after, head)
            for side, name in sides:
                side.start(_of_side(run, pool, [project.on(case, name) for case in cases]))
            with ProgressBar() as progress:
                progress.started(run, 0)
                diff_run.run(progress.finished)
            info = run.planning(map(case_id, diff_run.cases))
            found = diff_run.comparison(info, optional)
            if found.examples and not found.not_run:
                say("Looking into the cases whose results differ...", "dim")
                with suppress(KeyboardInterrupt):  # Ctrl-C here leaves the examples as they are.
                    found = diff_run.explain(info, optional)
            with uninterrupted(discard=True):
                for side, name in sides:
                    own = [project.on(case, name) for case in diff_run.cases]
                    results = filter(None, map(diff_run.results.get, own))
                    placed = (replace(result, position=n) for n, result in enumerate(results))
                    side.record(side.journal.info().planning(map(case_id, own)), placed)
                folder.add_files(comment.files(found))
    _show(found, out)
    raise typer.Exit(found.exit_code)


def _require_apart(out: Path, *names: str) -> None:
    """Refuse an output folder in which a side's reports would land in BASE or HEAD itself."""
    folders = {(out / side).resolve() for side in _SIDES}
    for name in names:
        if Path(name).resolve() in folders:
            raise UsageError(
                f"the reports would be written into the folder {name}, which is one of the two "
                "versions. Choose another --out."
            )


def _common_project(names: list[str]) -> Project:
    """Return the project of the sides that are trees, or else the default one."""
    found = {project.title: project for name in names if (project := project_of(name))}
    if len(found) > 1:
        raise UsageError(f"BASE and HEAD are {' and '.join(found)}. Give two versions of one.")
    return next(iter(found.values()), all_projects()[0])


def _cases(
    pool: Pool,
    project: Project,
    head: str,
    config: Path | None,
    axes: dict[str, list[Any]],
    known_defects: bool | None,
) -> tuple[list[Case], set[Case]]:
    """Return all cases, and those among them that are left out if neither side can run them."""
    is_default, has_gpu = not (config or axes), pool.sources.has_gpu
    if is_default and project.needs_gpu and not has_gpu:
        raise UsageError(f"comparing two versions of {project.title} needs an NVIDIA GPU.")
    chosen = project.plan(
        shipped_config(project.usual_config) if is_default else config, axes, head
    )
    if not chosen:
        raise UsageError(f"no case here runs {project.title} in a way that can be swapped.")
    configs = map(shipped_config, project.further_configs if is_default else ())
    further = [case for own in configs for case in project.plan(own, {}, head)]
    if known_defects or (known_defects is None and is_default):
        further += project.known_defect_cases(head)
    required = dict.fromkeys(project.on(case, None) for case in chosen)
    runnable = (case for case in further if has_gpu or not case.why_gpu())
    cases = required | dict.fromkeys(project.on(case, None) for case in runnable)
    return list(cases), cases.keys() - required.keys()


def _of_side(run: RunInfo, pool: Pool, cases: list[Case]) -> RunInfo:
    """Return the description of the run of one side's cases."""
    sources = {case.source for case in cases}
    return replace(
        run.planning(map(case_id, cases)),
        versions=pool.versions_of(cases[0]),
        graph_sources={name: sha for name, sha in run.graph_sources.items() if name in sources},
    )


def _show(found: Comparison, out: Path) -> None:
    for kind, lines in comment.blocks(found):
        text = "\n".join(line if kind in ("title", "text") else f"  {line}" for line in lines)
        say(f"\n{text}" if kind == "title" else text, "bold" if kind == "title" else "")
    say(f"\n{comment.headline(found)}", "bold")
    say(f"The comment is {out / comment.COMMENT}, beside {comment.TABLE} and each side's reports.")
