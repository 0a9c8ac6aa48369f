"""The library: run cases from Python, and get tables or an assertion back."""

import os
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from .core.case import Planned
from .core.config import load_plan, read_axes
from .core.errors import UsageError
from .core.grid import Grid, case_grid, plan
from .core.limits import DEFAULT_TIMEOUT
from .core.results import CaseResult, ExitCode
from .process.pool import Pool
from .report.journal import JOURNAL, Journal
from .report.summary import Summary
from .report.text import failure_message
from .run import run_plan

if TYPE_CHECKING:
    import pandas

_SHOWN_FAILURES = 5


class Results:
    """The results that the `verify` functions return. The object is true if the run is verified."""

    def __init__(self, summary: Summary, results: Sequence[CaseResult]) -> None:
        self._summary, self._results = summary, results

    @cached_property
    def cases(self) -> "pandas.DataFrame":
        """A row per case, with the columns of cases.csv."""
        from .report import tables

        return tables.frame(map(tables.case_row, self._results), tables.CASE_COLUMNS)

    @cached_property
    def gradients(self) -> "pandas.DataFrame":
        """A row per case, step and tensor, with the columns of gradients.csv."""
        from .report import tables

        rows = (row for result in self._results for row in tables.gradient_rows(result))
        return tables.frame(rows, tables.GRADIENT_COLUMNS)

    @property
    def engine(self) -> str:
        """The engine that ran the cases: `cuda` or `cpu`."""
        return self._summary.info.engine

    @property
    def exit_code(self) -> int:
        """The status with which `gradcheck verify` would exit."""
        return int(self._summary.exit_code)

    def __bool__(self) -> bool:
        return self.exit_code == ExitCode.VERIFIED

    def __repr__(self) -> str:
        return f"<Results on {self.engine}: {self._summary.verdict}>"

    def assert_verified(self) -> None:
        """Raise `AssertionError` unless some case was compared and none went wrong."""
        __tracebackhide__ = True
        if self:
            return
        summary = self._summary
        failures = (failure_message(r, summary.info) for r in summary.troubles[:_SHOWN_FAILURES])
        lines = [
            summary.verdict,
            summary.info.engine_note,
            summary.condition,
            *summary.not_checked,
            *summary.remarks,
            *failures,
        ]
        raise AssertionError("\n".join(filter(None, lines)))


def verify(
    config: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    jobs: int | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    out: str | os.PathLike[str] | None = None,
    strict: bool = False,
    **axes: object,
) -> Results:
    """Run a config, or the 27-case grid. Each keyword is an axis with a value or a list.

    Reports are written only if `out` is given. Bad input raises `UsageError`.
    """
    planned = load_plan(None if config is None else Path(config), read_axes(axes, Path.cwd()))
    return run_for_results(planned, Pool(device, jobs, timeout), out, strict)


def verify_case(
    case_id: str | None = None,
    *,
    device: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    out: str | os.PathLike[str] | None = None,
    strict: bool = False,
    **axes: object,
) -> Results:
    """Run one case, given by its id, by a value per axis, or by both."""
    grid = Grid({}) if case_id is None else case_grid(case_id)
    planned = plan([grid.overridden(read_axes(axes, Path.cwd()))])
    if len(planned) > 1:
        raise UsageError(
            f"these values make {len(planned)} cases, not one. Use verify() for a grid."
        )
    return run_for_results(planned, Pool(device, 1, timeout), out, strict)


def run_for_results(
    planned: Sequence[Planned],
    pool: Pool,
    out: str | os.PathLike[str] | None,
    strict: bool,
    settings: dict[str, object] | None = None,
) -> Results:
    """Check the planned cases, and return their results. Without `out`, no report is kept."""
    with pool, tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch if out is None else out)
        summary = run_plan(planned, pool, folder, strict=strict, settings=settings)
        if not summary.complete:
            raise KeyboardInterrupt  # `run_plan` caught the interrupt, to save the reports.
        return Results(summary, list(Journal(folder / JOURNAL).results()))
