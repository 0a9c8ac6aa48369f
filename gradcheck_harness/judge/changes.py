"""What a change to graph.py did to each case. Imports no torch."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..cases.case import Case
from .results import CaseResult, ExitCode, RunInfo

Change = Literal["new", "changed", "fixed", "same", "unchecked"]
CHANGES: tuple[Change, ...] = ("new", "changed", "fixed", "same", "unchecked")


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
        return "same" if base.fails_like(head) and base.spoils_like(head) else "changed"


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
        return any(pair.case.quantized and has_verdict(pair.head) for pair in self.pairs)

    @property
    def lacks_fp8(self) -> bool:
        return self.concerns_fp8 and not self.had_fp8

    @property
    def is_partial(self) -> bool:
        return bool(self.unreached or self.other_files or self.lacks_fp8 or self.doubtful)

    @property
    def exit_code(self) -> ExitCode:
        if self.counts["new"]:
            return ExitCode.FAILED
        return (
            ExitCode.INCONCLUSIVE
            if self.is_inconclusive or (self.info.strict and self.is_partial)
            else ExitCode.VERIFIED
        )

    @property
    def is_inconclusive(self) -> bool:
        """An error that is no verdict, such as a gap in the emulation, may hide a failure."""
        obscured = any(p.head.failure and not is_broken(p.head) for p in self.pairs)
        return obscured or bool(self.not_run) or not any(has_verdict(p.head) for p in self.pairs)
