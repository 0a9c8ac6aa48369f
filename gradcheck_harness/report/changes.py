"""What a change to graph.py did to each case. Imports no torch."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..core.case import Case
from ..core.gaps import Gap, distinct
from ..core.results import CaseResult, ExitCode, RunInfo
from ..core.wording import counted, some_of
from ..core.workload import fails_alike

Change = Literal["new", "changed", "fixed", "same", "unchecked"]
CHANGES: tuple[Change, ...] = ("new", "changed", "fixed", "same", "unchecked")
_NAMED_FILES, _NAMED_REASONS = 12, 4


def is_broken(result: CaseResult) -> bool:
    return result.failure is not None and result.failure.concerns_graphs


def has_verdict(result: CaseResult) -> bool:
    return result.status == "pass" or is_broken(result)


class Pair(NamedTuple):
    case: Case
    """With the default `graph_source`."""
    base: CaseResult
    head: CaseResult

    @property
    def change(self) -> Change:
        base, head = self.base, self.head
        if not has_verdict(base) or not has_verdict(head):
            return "unchecked"
        if is_broken(base) != is_broken(head):
            return "new" if is_broken(head) else "fixed"
        return "same" if fails_alike(base, head) and base.spoils_like(head) else "changed"


def _why_no_verdict(pair: Pair) -> str:
    if is_broken(pair.head):
        return " on BASE, and failing on HEAD."
    side = " on HEAD" if pair.base.status != pair.head.status else ""
    return f"{side}: {pair.head.reason}"


class Example(NamedTuple):
    """One of several cases that changed alike."""

    case: Case
    result: CaseResult
    cases: int
    known: str = ""
    """The known defect that it is, in a sentence."""


class SourceLine(NamedTuple):
    number: int
    text: str
    raises: bool
    is_removed: bool
    """Whether it is a line of BASE that HEAD lacks."""


@dataclass
class Difference:
    base: str
    head: str
    info: RunInfo
    pairs: list[Pair]
    """The cases that ran on both."""
    changed_statements: int
    unreached: list[SourceLine]
    other_files: list[str]
    concerns_fp8: bool
    examples: dict[str, list[Example]] = field(default_factory=dict)
    """For `new`, `changed` and `fixed`, and for `unchecked` where HEAD fails."""

    @property
    def counts(self) -> Counter[Change]:
        return Counter(pair.change for pair in self.pairs)

    @property
    def not_run(self) -> int:
        return self.info.planned - len(self.pairs)

    @property
    def doubtful(self) -> list[Pair]:
        """The unchecked cases, but for those that pass on HEAD, and so cannot have got worse."""
        return [p for p in self.pairs if p.change == "unchecked" and p.head.status != "pass"]

    @property
    def had_fp8(self) -> bool:
        return any(
            pair.case.value("recipe") != "none" and has_verdict(pair.head) for pair in self.pairs
        )

    @property
    def lacks_fp8(self) -> bool:
        return self.concerns_fp8 and not self.had_fp8

    @property
    def gaps(self) -> list[Gap]:
        """What the comparison leaves open, the gaps of the cases on HEAD included."""
        gaps = []
        if self.unreached:
            text = f"{counted(len(self.unreached), 'changed line')} never ran."
            gaps.append(Gap("changed lines", text))
        if self.lacks_fp8:
            remedy = " That needs a GPU." if self.info.engine == "cpu" else ""
            text = f"The change concerns FP8, which no case with a verdict had.{remedy}"
            gaps.append(Gap("fp8", text))
        if files := [file.removeprefix("transformer_engine/") for file in self.other_files]:
            text = f"Only graph.py ran. These changed too: {some_of(files, _NAMED_FILES)}."
            gaps.append(Gap("changed files", text))
        of_cases = (gap for pair in self.pairs for gap in pair.head.gaps)
        return distinct(gaps, self._without_verdict(), of_cases)

    def _without_verdict(self) -> Iterator[Gap]:
        reasons = Counter(map(_why_no_verdict, self.doubtful)).most_common()
        for why, count in reasons[:_NAMED_REASONS]:
            yield Gap("no verdict", f"{counted(count, 'case')} without a verdict{why}")
        if rest := sum(count for _, count in reasons[_NAMED_REASONS:]):
            yield Gap("no verdict", f"{counted(rest, 'more case')} without a verdict.")

    @property
    def exit_code(self) -> ExitCode:
        if self.counts["new"]:
            return ExitCode.FAILED
        return (
            ExitCode.INCONCLUSIVE
            if self.is_inconclusive or (self.info.strict and self.gaps)
            else ExitCode.VERIFIED
        )

    @property
    def is_inconclusive(self) -> bool:
        """An error that is no verdict, such as a gap in the emulation, may hide a failure."""
        obscured = any(p.head.failure and not is_broken(p.head) for p in self.pairs)
        return obscured or bool(self.not_run) or not any(has_verdict(p.head) for p in self.pairs)
