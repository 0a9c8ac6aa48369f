"""Reads a report's cases.csv and gradients.csv, even after a spreadsheet has saved them again."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from ..core.errors import UsageError, error_prefix
from ..core.failure import Failure, TensorKind, WrongNumbers, failure_from_cause
from ..core.ids import parse_id
from ..core.origin import Origin
from ..core.results import CaseResult, Compared, Status, TensorRow, TensorStatus
from ..core.text import decode
from .text import FORMULA_STARTS

_DELIMITERS = ",;\t|"
_CELL = rf'(?=(.*[{_DELIMITERS}])?[ "]*%s[ "]*([{_DELIMITERS}]|$))'
_HEADER = re.compile(f"(?im)^{_CELL % 'case'}{_CELL % 'status'}.*?(?P<delimiter>[{_DELIMITERS}])")
"""A line that has the cells `case` and `status`, in either order, up to its first delimiter."""
_Name = tuple[str, TensorKind, int]
_RESTORE = "Restore the file, or the journal.jsonl that was beside it."


def read_tables(folder: Path, counts: dict[str, int]) -> list[CaseResult]:
    """Rebuild the results of a run from the CSV files in `folder`.

    `counts` is the number of cases of each status according to run.json. Tables that disagree with
    it have lost or changed rows, and are refused.
    """
    cases_path, gradients_path = folder / "cases.csv", folder / "gradients.csv"
    # For each case: the first and last step of each tensor, and the number of rows at each step.
    tensors: defaultdict[str, dict[_Name, tuple[int, int]]] = defaultdict(dict)
    steps: defaultdict[str, Counter[int]] = defaultdict(Counter)
    differences: defaultdict[str, list[TensorRow]] = defaultdict(list)
    names: dict[_Name, _Name] = {}  # Cases share one copy of each key, to save memory.
    for cells in _rows(gradients_path, ("case", *TensorRow._fields[:-1])):
        row = TensorRow(
            cells.whole("step"),
            cells.text("tensor"),
            cells.word("kind", TensorKind),
            cells.word("status", TensorStatus),
            cells.number("max_abs_error"),
            cells.number("rel_error"),
            cells.text("diagnosis"),
            *map(cells.whole, TensorRow._fields[-5:-1]),
        )._replace(rank=cells.whole("rank") if "rank" in cells.by_column else 0)  # not in format 1
        case, key = cells.text("case"), (row.tensor, row.kind, row.rank)
        first, last = tensors[case].get(key, (row.step, row.step))
        tensors[case][names.setdefault(key, key)] = min(first, row.step), max(last, row.step)
        steps[case][row.step] += 1
        if row != TensorRow(*row[:3], rank=row.rank):
            differences[case].append(row)

    results: list[CaseResult] = []
    for cells in _rows(cases_path, ("case", "status", "reason", "tensors", "dtype")):
        case = cells.text("case")
        with error_prefix(f"{cells.place}: "):
            # From the id, since a spreadsheet turns 1.13.0 into a date and 2+1 into 3.
            settings = parse_id(case).settings() | {"dtype": cells.text("dtype").lower() or None}
        if (found := steps[case].total()) != cells.whole("tensors"):
            raise UsageError(
                f"{gradients_path} has {found} rows for {case}, not {cells.whole('tensors')}. "
                f"Spreadsheets drop every row after row 1,048,576. {_RESTORE}"
            )
        listed = sorted(steps[case])
        results.append(
            CaseResult(
                case,
                cells.word("status", Status),
                cells.text("reason"),
                settings,
                failure=_failure(cells),
                tensors=[
                    Compared(name, kind, last, rank, first)
                    for (name, kind, rank), (first, last) in tensors[case].items()
                ],
                listed_steps=listed if listed and listed[-1] > len(listed) else [],
                ranks=1 + max((rank for *_, rank in tensors[case]), default=0),
                differences=sorted(differences[case], key=lambda row: row.step),
                replays={"all": cells.whole("replays")} if cells.text("replays") else None,
                seconds=cells.number("seconds") or 0.0,
                position=len(results),
                expected=cells.text("expected"),
            )
        )
    if (tally := Counter[str](result.status for result in results)) != Counter(counts):
        raise UsageError(
            f"{cases_path} holds {dict(tally)}, but run.json says {counts}. {_RESTORE}"
        )
    return results


def _failure(cells: "_Cells") -> Failure | None:
    """Return as much of a case's failure as its row holds."""
    failure = failure_from_cause(cells.text("cause"))
    if isinstance(failure, WrongNumbers) and cells.text("module"):
        failure = replace(failure, origin=Origin(module=cells.text("module")))
    return failure and replace(failure, place=cells.text("location"))


class _Cells:
    """One row of a CSV file. `place` gives its file and line for error messages."""

    def __init__(self, cells: dict[str, str], place: str) -> None:
        self.by_column, self.place = cells, place

    def text(self, column: str) -> str:
        """Return a cell's text, without the apostrophe that stops it from running as a formula."""
        text = self.by_column.get(column, "").strip()
        return text[1:] if text.startswith("'") and text[1:].startswith(FORMULA_STARTS) else text

    def word(self, column: str, literal: object) -> Any:
        """Return a cell in lower case. It must be one of the values of the type `literal`."""
        if (word := self.text(column).lower()) not in get_args(literal):
            raise self._bad(column, f"one of {', '.join(get_args(literal))}")
        return word

    def number(self, column: str) -> float | None:
        """Return a cell's number, which may have a decimal comma, or None for an empty cell."""
        text = self.text(column)
        try:
            return float(text.replace(",", ".")) if text else None
        except ValueError:
            raise self._bad(column, "a number") from None

    def whole(self, column: str) -> int:
        """Return a cell's integer, which may be formatted as in `1,234` or `12.00`."""
        if re.fullmatch(r"[1-9]\d{0,2}[.,]000", self.text(column)):
            raise UsageError(
                f"{self.place}: {column} is {self.text(column)!r}, where the zeros could be "
                "thousands or decimals. Save the column as plain whole numbers."
            )
        text = re.sub(r"(?<=\d)[,.' \u00a0\u202f](?=\d{3}(?!\d))", "", self.text(column))
        if not (match := re.fullmatch(r"(\d{1,18})([.,]0*)?", text)):
            raise self._bad(column, "a whole number")
        return int(match[1])

    def _bad(self, column: str, wanted: str) -> UsageError:
        return UsageError(
            f"{self.place}: {column} is {self.text(column)!r}, not {wanted}. {_RESTORE}"
        )


def _rows(path: Path, required: Sequence[str]) -> Iterator[_Cells]:
    """Yield the rows below the header that are not blank. Titles may stand above the header."""
    try:
        text = decode(path.read_bytes(), path)
        if not (header := _HEADER.search(text)):
            raise UsageError(
                f"{path} has no header with `case` and `status`. Save it as CSV, with its header."
            )
        title_lines = text.count("\n", 0, header.start())
        lines = io.StringIO(text[header.start() :])
        reader = csv.reader(lines, delimiter=header["delimiter"], skipinitialspace=True)
        columns = [re.sub(r"[- ]", "_", name.strip().lower()) for name in next(reader)]
        if absent := [name for name in required if name not in columns]:
            raise UsageError(f"{path} lacks the column {absent[0]!r}. {_RESTORE}")
        for cells in reader:
            if any(cell.strip() for cell in cells):
                place = f"{path}, line {title_lines + reader.line_num}"
                yield _Cells(dict(zip(columns, cells, strict=False)), place)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. {_RESTORE}") from None
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}. {_RESTORE}") from None
