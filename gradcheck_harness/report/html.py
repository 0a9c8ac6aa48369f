"""report.html: a single file, which embeds the results as JSON for the page's script."""

import json
import math
import shutil
from contextlib import suppress
from dataclasses import astuple, replace
from typing import IO, Any

import jinja2

from ..core.catalog import all_axes
from ..core.errors import UsageError
from ..core.ids import parse_id
from ..core.results import TROUBLE, WORST_FIRST, CaseResult, RunInfo, TensorRow
from ..core.wording import verify_command
from .summary import Summary
from .text import label, line_heading, named_cause, printable, rerun_command, title

_DATA_MARK = "__CASES__"


class PageData:
    """Encodes results as short JSON lines. A value that cases share is stored once, by index."""

    def __init__(self, info: RunInfo) -> None:
        self._info = info
        self._shared: dict[str, int] = {}

    def line(self, result: CaseResult) -> str:
        """Return one case's entry in the page's data. page.js decodes it."""
        order: tuple[float, ...] = ()
        with suppress(UsageError):  # The id may have an axis from a later release.
            order = (parse_id(result.case).pass_order() if result.cell else None) or ()
        tensors = [
            (label(t.name, t.kind, t.rank, result.ranks), *t[1:3], t.first_step)
            for t in result.tensors
        ]
        texts: tuple[str, ...] = result.cause, result.expected, result.traceback
        texts += ("", "") if result.cell else (title(result), rerun_command(result, self._info))
        modules = [astuple(row) for row in result.origin.modules] if result.origin else []
        evidence = order, tensors, list(result.steps), result.replays, modules, result.losses
        parts = _answer(result), *map(printable, texts), *evidence
        settings = [result.settings.get(name) for name in all_axes()]
        shared = list(map(self._share, parts))
        return _json([result.case, result.status, settings, self._rows(result), *shared]) + ",\n"

    def _rows(self, result: CaseResult) -> list[list[Any]]:
        """Return a row for each tensor that differs, in the order in which they went wrong.

        A row holds the tensor's index, its first diagnosis, and its error at each listed step.
        """
        places = {(t.name, t.kind, t.rank): index for index, t in enumerate(result.tensors)}
        columns = {step: index for index, step in enumerate(result.steps)}
        rows: dict[int, list[Any]] = {}
        for row in (*result.wrong, *(row for row in result.differences if row.status == "ok")):
            index = places[row.tensor, row.kind, row.rank]
            if index not in rows:
                rows[index] = [index, self._share(printable(row.diagnosis)), [0] * len(columns)]
            rows[index][2][columns[row.step]] = _cell(row)
        return list(rows.values())

    def _share(self, value: object) -> int:
        return self._shared.setdefault(_json(value), len(self._shared))

    def write(self, file: IO[str], summary: Summary, lines: IO[str]) -> None:
        """Write the page, copying the cases' entries from the file `lines`."""
        templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
        page = templates.get_template("report.html").render(summary=summary, data=_DATA_MARK)
        head, _, tail = page.rpartition(_DATA_MARK)
        constants = {
            "axes": list(all_axes()),
            "worstFirst": WORST_FIRST,
            "trouble": TROUBLE,
            "command": verify_command(summary.info),
            "folder": printable(summary.info.folder),
        }
        file.write(f'{head}{{"constants":{_json(constants)},"cases":[\n')
        shutil.copyfileobj(lines, file)
        file.write('null],"shared":[')
        file.writelines(f"{text},\n" for text in self._shared)
        file.write(f"null]}}{tail}")


def _answer(result: CaseResult) -> dict[str, Any]:
    """Return a result's explanation. The gaps are left out, since the header lists them."""
    reason = result.reason
    for gap in result.gaps:
        reason = reason.replace(gap.text, "")
    found, notes = replace(result, reason=reason.strip()).explained()
    texts = {
        "what": found.what,
        "where": found.where,
        "fix": found.fix,
        "notes": notes,
        "label": named_cause(result).strip(),
    }
    return {name: printable(text) for name, text in texts.items()} | {
        "why": list(map(printable, found.why)),
        "lines": [[printable(line_heading(line)), printable(line.text)] for line in found.lines],
    }


def _cell(row: TensorRow) -> float | str:
    """Return the relative error, negated if it is within the tolerance, or a word such as NaN."""
    if row.rel_error is None or not math.isfinite(row.rel_error):
        return {"nan": "NaN", "missing": "missing"}.get(row.status, "differs")
    return float(f"{row.rel_error:.6g}") * (-1 if row.status == "ok" else 1) or "differs"


def _json(value: Any) -> str:
    # Escape "<", so that no text in the data can close the script element.
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
