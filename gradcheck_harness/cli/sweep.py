"""`gradcheck verify`, `list` and `report`."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.case import Planned
from ..core.config import load_plan
from ..core.grid import case_grid, ignored_values, plan
from ..core.ids import case_id
from ..core.limits import DEFAULT_TIMEOUT
from ..core.redaction import redacted
from ..process import balance
from ..process.pool import Pool
from ..report.merge import merge
from ..run import run_plan
from .options import (
    Config,
    Device,
    Jobs,
    Out,
    Shard,
    Strict,
    Timeout,
    axis_values,
    with_axis_flags,
)
from .output import ProgressBar, conclude

CaseIds = Annotated[
    list[str] | None,
    typer.Option(
        "--case", metavar="ID", help="Select only the case with this id. May be repeated."
    ),
]


@with_axis_flags
def verify(
    config: Config = None,
    device: Device = "auto",
    out: Out = Path("reports/latest"),
    jobs: Jobs = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    fail_fast: Annotated[
        bool, typer.Option("--fail-fast", help="Stop at the first case that goes wrong.")
    ] = False,
    resume: Annotated[
        bool,
        typer.Option("--resume", help="Continue the run in --out, skipping its finished cases."),
    ] = False,
    strict: Strict = False,
    shard: Shard = None,
    case: CaseIds = None,
    **axes: Any,
) -> None:
    """Train each case with and without graphs, compare every gradient, and write reports.

    Each axis flag takes one value or a list. For example, `--layers 1,2 --grads zeroed` runs the
    grid with one and with two layers per chunk.
    """
    planned = _select(config, case, axes)
    flags = {name: texts for name, texts in axes.items() if texts}
    with Pool(device, jobs, timeout) as pool, ProgressBar() as progress:
        summary = run_plan(
            planned,
            pool,
            out,
            shard=balance.parse_shard(shard) if shard is not None else None,
            resume=resume,
            fail_fast=fail_fast,
            strict=strict,
            progress=progress,
            settings={"config": config and str(config), "flags": flags, "timeout": timeout},
        )
    conclude(summary, out)


@with_axis_flags
def list_cases(
    config: Config = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with each case's axes and order of passes.")
    ] = False,
    shard: Shard = None,
    case: CaseIds = None,
    **axes: Any,
) -> None:
    """Print the ids of the cases, without running them."""
    planned = _select(config, case, axes)
    if shard is not None:
        planned = balance.shard(planned, *balance.parse_shard(shard))
    for line in ignored_values(planned):
        print(line, file=sys.stderr)
    cases = (item.case for item in planned)
    if as_json:
        rows = ({"case": case_id(c), **c.settings(), "order": c.pass_order()} for c in cases)
        print("[\n" + ",\n".join(json.dumps(redacted(row)) for row in rows) + "\n]")
    else:
        print("\n".join(map(case_id, cases)))


def report(
    folders: Annotated[list[Path], typer.Argument(help="The output folders of runs or shards.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="The folder for the reports. Default: the input if there is only one, and "
            "otherwise reports/merged.",
        ),
    ] = None,
    strict: Strict = False,
) -> None:
    """Merge the reports of several runs or shards, or regenerate those of one run."""
    out = out or (folders[0] if len(folders) == 1 else Path("reports/merged"))
    conclude(merge(folders, out, strict), out)


def _select(config: Path | None, ids: list[str] | None, axes: dict[str, Any]) -> list[Planned]:
    overrides = axis_values(axes)
    if not ids:
        return load_plan(config, overrides)
    expected = {item.case: item.expected for item in load_plan(config, {})} if config else {}
    chosen = plan([case_grid(text).overridden(overrides) for text in ids])
    return [replace(item, expected=expected.get(item.case)) for item in chosen]
