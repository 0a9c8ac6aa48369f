"""The result of `gradcheck diff`: how each case fared before and after a change to graph.py."""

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
    """Return whether the case failed in a way that can be blamed on the graphs."""
    return result.failure is not None and result.failure.concerns_graphs


def has_verdict(result: CaseResult) -> bool:
    """Return whether the result says that the graphs work, or that they do not."""
    return result.status == "pass" or is_broken(result)


class Pair(NamedTuple):
    """The results of one case on BASE and on HEAD."""

    case: Case
    """The case, with `graph_source` at its default."""
    base: CaseResult
    head: CaseResult

    @property
    def change(self) -> Change:
        """How the case's result on HEAD differs from its result on BASE."""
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
    """A case that stands for a group of cases whose results changed in the same way."""

    case: Case
    result: CaseResult
    cases: int
    known: str = ""
    """A sentence that names the known defect which the failure matches, if any."""


class ChangedLine(NamedTuple):
    """The first line of a changed statement in graph.py."""

    number: int
    text: str
    raises: bool
    is_removed: bool
    """Whether it is a line of BASE that HEAD lacks."""


@dataclass
class Comparison:
    """The results of the same cases on two versions of graph.py, and the changes that never ran."""

    base: str
    head: str
    info: RunInfo
    pairs: list[Pair]
    """The cases that ran on both."""
    changed_statements: int
    unreached: list[ChangedLine]
    other_files: list[str]
    concerns_fp8: bool
    examples: dict[str, list[Example]] = field(default_factory=dict)
    """Examples by kind of change: `new`, `changed`, `fixed`, and `unchecked` if HEAD fails."""

    @property
    def counts(self) -> Counter[Change]:
        """The number of cases with each kind of change."""
        return Counter(pair.change for pair in self.pairs)

    @property
    def not_run(self) -> int:
        """The number of planned cases that did not finish on both sides."""
        return self.info.planned - len(self.pairs)

    @property
    def doubtful(self) -> list[Pair]:
        """The unchecked cases that may have got worse, which are those that do not pass on HEAD."""
        return [p for p in self.pairs if p.change == "unchecked" and p.head.status != "pass"]

    @property
    def had_fp8(self) -> bool:
        """Whether any case with an FP8 or FP4 recipe has a verdict on HEAD."""
        return any(
            pair.case.value("recipe") != "none" and has_verdict(pair.head) for pair in self.pairs
        )

    @property
    def gaps(self) -> list[Gap]:
        """Everything that the comparison left unchecked, including the gaps of the cases on
        HEAD."""
        return distinct(self._own_gaps(), *(pair.head.gaps for pair in self.pairs))

    def _own_gaps(self) -> Iterator[Gap]:
        if self.unreached:
            yield Gap("changed lines", f"{counted(len(self.unreached), 'changed line')} never ran.")
        if self.concerns_fp8 and not self.had_fp8:
            remedy = " That needs a GPU." if self.info.engine == "cpu" else ""
            yield Gap("fp8", f"The change concerns FP8, but no FP8 case reached a verdict.{remedy}")
        if files := [file.removeprefix("transformer_engine/") for file in self.other_files]:
            text = f"Only graph.py ran. These changed too: {some_of(files, _NAMED_FILES)}."
            yield Gap("changed files", text)
        reasons = Counter(map(_why_no_verdict, self.doubtful)).most_common()
        for why, count in reasons[:_NAMED_REASONS]:
            yield Gap("no verdict", f"{counted(count, 'case')} without a verdict{why}")
        if rest := sum(count for _, count in reasons[_NAMED_REASONS:]):
            yield Gap("no verdict", f"{counted(rest, 'more case')} without a verdict.")

    @property
    def exit_code(self) -> ExitCode:
        """The exit status of `gradcheck diff`. Only a newly broken case counts as a failure."""
        if self.counts["new"]:
            return ExitCode.FAILED
        return (
            ExitCode.INCONCLUSIVE
            if self.is_inconclusive or (self.info.strict and self.gaps)
            else ExitCode.VERIFIED
        )

    @property
    def is_inconclusive(self) -> bool:
        """Whether a new failure could have gone unseen.

        That is so if some case did not run, if no case has a verdict, or if a case ended in an
        error that says nothing about the graphs, such as an operation that is not emulated.
        """
        obscured = any(p.head.failure and not is_broken(p.head) for p in self.pairs)
        return obscured or bool(self.not_run) or not any(has_verdict(p.head) for p in self.pairs)
