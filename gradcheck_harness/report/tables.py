"""cases.csv and gradients.csv, which pandas writes in batches of rows."""

from collections.abc import Iterable, Sequence
from typing import IO, Any

import pandas

from ..core.catalog import all_axes
from ..core.results import CaseResult, TensorRow, severity
from .text import spreadsheet_safe

CASE_COLUMNS = (
    *("case", "status", "reason", *all_axes()),
    *("tensors", "mismatch", "nan", "missing", "max_abs_error", "rel_error", "worst_tensor"),
    *("cause", "expected", "seconds", "replays", "location", "module"),
)
GRADIENT_COLUMNS = ("case", *TensorRow._fields)
_TYPES: dict[str, Any] = {"max_abs_error": float, "rel_error": float, "replays": "Int64"}
_CELLS_PER_SLICE = 50_000


def case_row(result: CaseResult) -> tuple[Any, ...]:
    """Return a result's row of cases.csv."""
    rows = result.differences
    statuses = [row.status for row in rows]
    worst = max(rows, key=severity, default=None)
    measured = bool(result.tensors) and all(row.max_abs_error is not None for row in rows)
    return (
        *(result.case, result.status, result.reason),
        *(result.settings.get(name) for name in all_axes()),
        result.row_count,
        *(statuses.count(status) for status in ("mismatch", "nan", "missing")),
        max((row.max_abs_error or 0.0 for row in rows), default=0.0) if measured else None,
        worst.rel_error if worst else 0.0 if result.tensors else None,
        worst.tensor if worst else "",
        *(result.cause, result.expected, result.seconds),
        None if result.replays is None else sum(result.replays.values()),
        result.location,
        result.origin.module if result.origin else "",
    )


def gradient_rows(result: CaseResult) -> Iterable[tuple[Any, ...]]:
    """Return a result's rows of gradients.csv."""
    return ((result.case, *row) for row in result.rows())


def frame(rows: Iterable[tuple[Any, ...]], columns: Sequence[str]) -> pandas.DataFrame:
    """Return the rows as a DataFrame, whose numeric columns keep their type even when empty."""
    return pandas.DataFrame(list(rows), columns=list(columns)).astype(
        {name: kind for name, kind in _TYPES.items() if name in columns}
    )


class CsvWriter:
    """Writes a CSV file in batches, escaping text that a spreadsheet would run as a formula."""

    def __init__(self, file: IO[str], columns: Sequence[str]) -> None:
        self._file, self._columns = file, columns
        self._rows: list[tuple[Any, ...]] = []
        self._header = True

    def extend(self, rows: Iterable[tuple[Any, ...]]) -> None:
        """Add rows, and write the batch if it is full."""
        self._rows.extend(rows)
        if len(self._rows) * len(self._columns) >= _CELLS_PER_SLICE:
            self.flush()

    def flush(self) -> None:
        """Write the pending rows. Call this after the last row."""
        table = frame(self._rows, self._columns)
        for name in table.select_dtypes(exclude=["number", "bool"]):
            texts = [value for value in table[name].unique() if isinstance(value, str)]
            if unsafe := {t: safe for t in texts if (safe := spreadsheet_safe(t)) != t}:
                table[name] = table[name].replace(unsafe)
        table.to_csv(self._file, header=self._header, index=False, lineterminator="\n")
        self._rows, self._header = [], False
