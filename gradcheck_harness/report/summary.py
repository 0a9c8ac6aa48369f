"""The totals of a run, gathered one result at a time so that large runs need little memory."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..core.catalog import all_axes
from ..core.failure import WrongNumbers
from ..core.gaps import Gap, distinct
from ..core.results import TROUBLE, WORST_FIRST, CaseResult, ExitCode, RunInfo, Status, exit_code
from ..core.wording import some_of
from .condition import failure_condition

SHOWN_FAILURES = 30
SHOWN_TENSORS = 5
_NAMED_FLAGS = 3
_MOST_ROWS, _MOST_COLUMNS = 40, 10
_PROTECTIONS = {
    "overlay": "Files were protected by a private overlay mount, which covers every program.",
    "redirect": (
        "Files were protected by redirecting system calls, which covers every program. An overlay "
        "mount was not possible here, so new files were really created, and removed after each run."
    ),
    "python": (
        "Files were protected from Python, torch.save and safetensors only, since this machine "
        "allows neither an overlay mount nor a filter of system calls. What other programs wrote "
        "was really written."
    ),
    "none": "Files were not protected (--in-place): each run wrote to the real ones.",
}
_VERBS = {"changed": "change", "removed": "remove", "created": "create"}
_NAMED_PATHS = 10


class Summary:
    """The counts, gaps, notes and verdict of a run, from which every overview is rendered."""

    def __init__(self, info: RunInfo) -> None:
        self.info = info
        self.counts: Counter[Status] = Counter()
        self.troubles: list[CaseResult] = []
        """The first few bad results, each with only its worst tensors."""
        self.notes: Counter[tuple[Status, str]] = Counter()
        """Why cases were skipped, were expected to fail, or passed with a remark."""
        self.unfinished = dict.fromkeys(info.cases)
        """The ids of the planned cases that have no result."""
        self.file_protection = info.file_protection
        self.attempted_writes = dict(info.attempted_writes)
        self._gaps_of_cases: dict[Gap, None] = {}
        self._cells: defaultdict[tuple[Any, ...], Counter[Status]] = defaultdict(Counter)
        self._settings: list[tuple[Any, ...]] = []
        self._failed: list[bool] = []
        self._without_verdict = 0
        self._shared: dict[tuple[str, Any], Any] = {}

    def add(self, result: CaseResult) -> None:
        """Count one result."""
        status = result.status
        self.counts[status] += 1
        self.unfinished.pop(result.case, None)
        self._gaps_of_cases |= dict.fromkeys(result.gaps)
        self.file_protection = result.file_protection or self.file_protection
        self.attempted_writes |= result.attempted_writes
        if result.cell:
            self._cells[result.cell][status] += 1
        if status in TROUBLE:
            if len(self.troubles) < SHOWN_FAILURES:
                worst = result.worst_parameters(SHOWN_TENSORS)
                self.troubles.append(replace(result, tensors=[], differences=worst))
        elif status == "xfail":
            self.notes[status, result.expected] += 1
        elif (note := self._without_gaps(result)) or status == "skipped":
            self.notes[status, note] += 1
        if result.failure and not isinstance(result.failure, WrongNumbers):
            self._without_verdict += 1
        elif status != "skipped" and result.cell:
            values = ((name, result.settings.get(name)) for name in all_axes())
            self._settings.append(tuple(self._shared.setdefault(pair, pair[1]) for pair in values))
            self._failed.append(status in ("fail", "xfail"))

    def _without_gaps(self, result: CaseResult) -> str:
        """Return the reason without the texts of its gaps, which have a list of their own."""
        reason = result.reason
        for gap in (*result.gaps, *self.info.not_checked):
            reason = reason.replace(f" {gap.text}", "").replace(gap.text, "")
        return reason.strip()

    @property
    def complete(self) -> bool:
        """Whether every planned case has a result, and no shard is missing."""
        return not self.unfinished and not self.info.missing_shards

    @property
    def exit_code(self) -> ExitCode:
        """The run's exit status. Under `--strict`, any gap makes a verified run inconclusive."""
        code = exit_code(self.counts, self.complete)
        falls_short = code == ExitCode.VERIFIED and self.info.strict and self.gaps
        return ExitCode.INCONCLUSIVE if falls_short else code

    @property
    def gaps(self) -> list[Gap]:
        """Everything that was not checked: by the run, within a case, or because of a skipped
        case."""
        skipped = (
            Gap("skipped cases", f"{count} skipped: {why}")
            for (status, why), count in self.notes.most_common()
            if status == "skipped"
        )
        return distinct(self.info.gaps, self._gaps_of_cases, skipped)

    @property
    def not_checked(self) -> list[str]:
        """The text of each gap."""
        return [gap.text for gap in self.gaps]

    @property
    def remarks(self) -> list[str]:
        """The notes for the reader that are not gaps, such as why cases were expected to fail."""
        return [*self.run_remarks, *self.case_remarks]

    @property
    def case_remarks(self) -> list[str]:
        """What the cases that passed, or that failed as expected, have to say."""
        notes = self.notes.most_common()
        return [f"{n} {status}: {why}" for (status, why), n in notes if status != "skipped"]

    @property
    def run_remarks(self) -> list[str]:
        """The notes that belong to no case, such as the flags that were changed to fit a job."""
        return [*self.info.remarks, *_file_notes(self.file_protection, self.attempted_writes)]

    @property
    def is_one_answer(self) -> bool:
        """Whether the run checked a single script or job, and not a grid."""
        return self.counts.total() == 1 and not self._cells and not self.unfinished

    @property
    def unshown_troubles(self) -> int:
        """The number of bad results beyond those that `troubles` keeps."""
        return sum(self.counts[status] for status in TROUBLE) - len(self.troubles)

    @cached_property
    def condition(self) -> str | None:
        """A sentence on which axis values make cases fail, if a short condition describes them."""
        found = failure_condition(list(all_axes()), self._settings, self._failed)
        if not found or not self.counts["fail"]:
            return None
        unknown = f" That leaves aside {self._without_verdict} without a verdict on their numbers."
        return f"This grid {found}.{unknown if self._without_verdict else ''}"

    @property
    def incompleteness(self) -> str | None:
        """A sentence on the cases and shards that are missing, or None if the run is complete."""
        parts = []
        if self.unfinished:
            parts.append(f"{len(self.unfinished)} of {self.info.planned} cases did not run")
        if self.info.missing_shards:
            parts.append(f"missing shards: {', '.join(self.info.missing_shards)}")
        return f"The run is incomplete: {'; '.join(parts)}." if parts else None

    @property
    def verdict(self) -> str:
        """The headline, such as `FAILED: 2 fail, 25 pass`."""
        code = exit_code(self.counts, self.complete)
        word = "FAILED" if code == ExitCode.FAILED else "INCONCLUSIVE"
        if code == ExitCode.VERIFIED:
            word = "PARTLY VERIFIED" if self.gaps else "VERIFIED"
            word = "AS EXPECTED" if self.counts["xfail"] else word
        tally = ", ".join(f"{self.counts[s]} {s}" for s in WORST_FIRST if self.counts[s])
        if self.counts.total() == self.counts["skipped"]:
            tally += "; nothing was compared" if tally else "nothing was compared"
        if self.info.unchecked:
            tally += "; changes outside graph.py were not checked"
        if flags := list(self.info.unchecked_flags):
            tally += f"; not checked: {some_of(flags, _NAMED_FLAGS)}"
        if code != self.exit_code:
            tally += "; --strict allows no gaps"
        return f"{word}: {tally}"

    def table(self) -> list[list[str]]:
        """Return the table of verdicts, header first.

        It has a row for each pair of chunks and microbatches, and a column for each layer count.
        """
        bad = [key for key, cell in self._cells.items() if any(cell[s] for s in TROUBLE)]
        keys = [*bad, *self._cells]  # Failures come first, so that they survive the cut below.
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


def _file_notes(protection: str, writes: Mapping[str, str]) -> list[str]:
    """Return a line on how files were protected, and one for each kind of attempted write."""
    notes = [_PROTECTIONS[protection]] if protection in _PROTECTIONS else []
    for outcome, verb in _VERBS.items():
        if paths := [path for path, found in writes.items() if found == outcome]:
            notes.append(f"The script tried to {verb}: {some_of(paths, _NAMED_PATHS)}.")
    return notes
