"""What the overviews of a run need, gathered one result at a time in little memory."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..cases.case import AXES, COUNTS
from ..judge.results import TROUBLE, WORST_FIRST, CaseResult, ExitCode, RunInfo, Status, exit_code
from .condition import failure_condition

SHOWN_FAILURES = 30
SHOWN_TENSORS = 5
_MOST_ROWS, _MOST_COLUMNS = 40, 10


class Summary:
    def __init__(self, info: RunInfo) -> None:
        self.info = info
        self.counts: Counter[Status] = Counter()
        self.troubles: list[CaseResult] = []
        """The first few bad results, each with only its worst tensors."""
        self.notes: Counter[tuple[Status, str]] = Counter()
        """Why cases were skipped, were expected to fail, or passed with a remark."""
        self._cells: defaultdict[tuple[Any, ...], Counter[Status]] = defaultdict(Counter)
        self._settings: list[tuple[Any, ...]] = []
        self._failed: list[bool] = []
        self._shared: dict[tuple[str, Any], Any] = {}

    def add(self, result: CaseResult) -> None:
        status = result.status
        self.counts[status] += 1
        self._cells[tuple(result.settings[name] for name in COUNTS)][status] += 1
        if status in TROUBLE:
            if len(self.troubles) < SHOWN_FAILURES:
                worst = result.worst_parameters(SHOWN_TENSORS)
                self.troubles.append(replace(result, tensors=[], differences=worst))
        elif result.reason:
            self.notes[status, result.expected if status == "xfail" else result.reason] += 1
        if status != "skipped":
            values = ((name, result.settings.get(name)) for name in AXES)
            self._settings.append(tuple(self._shared.setdefault(pair, pair[1]) for pair in values))
            self._failed.append(status in ("fail", "xfail"))

    @property
    def total(self) -> int:
        return sum(self.counts.values())

    @property
    def complete(self) -> bool:
        return self.total >= self.info.planned and not self.info.missing_shards

    @property
    def exit_code(self) -> ExitCode:
        return exit_code(self.counts, self.complete)

    @property
    def unshown_troubles(self) -> int:
        return sum(self.counts[status] for status in TROUBLE) - len(self.troubles)

    @cached_property
    def condition(self) -> str | None:
        found = failure_condition(list(AXES), self._settings, self._failed)
        return f"This grid {found}." if found and self.counts["fail"] else None

    @property
    def incompleteness(self) -> str | None:
        parts = []
        if self.total < self.info.planned:
            parts.append(
                f"{self.info.planned - self.total} of {self.info.planned} cases did not run"
            )
        if self.info.missing_shards:
            parts.append(f"missing shards: {', '.join(self.info.missing_shards)}")
        return f"The run is incomplete: {'; '.join(parts)}." if parts else None

    @property
    def verdict(self) -> str:
        word = {ExitCode.VERIFIED: "VERIFIED", ExitCode.FAILED: "FAILED"}.get(self.exit_code)
        tally = ", ".join(f"{self.counts[s]} {s}" for s in WORST_FIRST if self.counts[s])
        if self.total == self.counts["skipped"]:
            tally += "; nothing was compared" if tally else "nothing was compared"
        return f"{word or 'INCONCLUSIVE'}: {tally}"

    def table(self) -> list[list[str]]:
        """Return the verdicts with a row per chunks and microbatches, and a column per layers."""
        bad = [key for key, cell in self._cells.items() if any(cell[s] for s in TROUBLE)]
        keys = [*bad, *self._cells]  # where the table must be cut, failures stay in it
        rows = sorted(list(dict.fromkeys(key[:2] for key in keys))[:_MOST_ROWS])
        columns = list(dict.fromkeys(key[2] for key in keys))[:_MOST_COLUMNS]
        columns.sort(key=lambda layers: (isinstance(layers, str), layers))
        return [["chunks", "microbatches", *(f"layers {layers}" for layers in columns)]] + [
            [*map(str, row), *(_cell_text(self._cells.get((*row, layers))) for layers in columns)]
            for row in rows
        ]


def _cell_text(cell: Counter[Status] | None) -> str:
    if not cell:
        return ""
    worst = next(status for status in WORST_FIRST if cell[status])
    word, total = worst.upper() if worst in TROUBLE else worst, sum(cell.values())
    return word if total == 1 else f"{word} {cell[worst]}/{total}"
