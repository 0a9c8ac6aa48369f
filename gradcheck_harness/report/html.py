"""report.html: one file, with its data as JSON for the page's script."""

import json
import math
import shutil
from contextlib import suppress
from typing import IO, Any

import jinja2

from ..cases.case import AXES
from ..cases.ids import parse_id
from ..errors import UsageError
from ..judge.results import TROUBLE, WORST_FIRST, CaseResult, TensorRow
from ..judge.wording import on_rank
from .summary import Summary
from .text import printable, rerun_command

_DATA_MARK = "__CASES__"
_MOST_PASSES = 2000  # a longer timeline is cut
_DIAGNOSES = 128  # tensors per case whose diagnosis is kept; gradients.csv has all


class PageData:
    """Turns results into short JSON lines. What cases share is stored once, and referred to."""

    def __init__(self) -> None:
        self._shared: dict[str, int] = {}

    def line(self, result: CaseResult) -> str:
        order: list[float] = []
        with suppress(UsageError):  # an id with an axis from a later release
            order = list(parse_id(result.case).full_order()[:_MOST_PASSES])
        rows = {(t.name, t.kind, t.rank): index for index, t in enumerate(result.tensors)}
        columns = {step: index for index, step in enumerate(result.steps)}
        cells = bytearray(b"." * (len(rows) * len(columns)) if result.differences else b"")
        for row in result.differences:
            place = rows[row.tensor, row.kind, row.rank] * len(columns) + columns[row.step]
            cells[place] = ord(_cell(row))
        tensors = [(on_rank(t.name, t.rank, result.ranks), *t[1:3]) for t in result.tensors]
        wrong = result.wrong
        causes = [row for row in wrong if row.step == wrong[0].step][:_DIAGNOSES]
        return (
            _json(
                [
                    result.case,
                    result.status,
                    self._share(printable(result.reason)),
                    [result.settings.get(name) for name in AXES],
                    self._share(order),
                    self._share(tensors),
                    self._share(list(columns)),
                    cells.decode(),
                    [[rows[r.tensor, r.kind, r.rank], self._share(r.diagnosis)] for r in causes],
                    self._share(printable(result.traceback)),
                ]
            )
            + ",\n"
        )

    def _share(self, value: object) -> int:
        return self._shared.setdefault(_json(value), len(self._shared))

    def write(self, file: IO[str], summary: Summary, lines: IO[str]) -> None:
        templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
        page = templates.get_template("report.html").render(summary=summary, data=_DATA_MARK)
        head, _, tail = page.rpartition(_DATA_MARK)
        constants = {
            "axes": list(AXES),
            "worstFirst": WORST_FIRST,
            "trouble": TROUBLE,
            "command": rerun_command("CASE", summary.info.engine),
        }
        file.write(f'{head}{{"constants":{_json(constants)},"cases":[\n')
        shutil.copyfileobj(lines, file)
        file.write('null],"shared":[')
        file.writelines(f"{text},\n" for text in self._shared)
        file.write(f"null]}}{tail}")


def _cell(row: TensorRow) -> str:
    """Return N, M or t (within tolerance), or a digit d for a relative error near 1e-d."""
    if row.status != "mismatch":
        return {"nan": "N", "missing": "M", "ok": "t"}[row.status]
    return str(min(9, round(-math.log10(min(row.rel_error or 1, 1)))))


def _json(value: Any) -> str:
    # With no "<" in it, no text can close the script element.
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
