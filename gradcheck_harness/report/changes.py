"""The result of `gradcheck diff`: how each case fared before and after a change."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..core.case import Case
from ..core.failure import Crash, Exceptional, NoReference, TimeOut
from ..core.gaps import Gap, distinct
from ..core.results import CaseResult, ExitCode, RunInfo
from ..core.wording import counted, some_files

Change = Literal["new", "changed", "fixed", "same", "unchecked"]
CHANGES: tuple[Change, ...] = ("new", "changed", "fixed", "same", "unchecked")
SHOWN_EXAMPLES = 4
"""How many examples the comment shows for each kind of change."""
_NAMED_REASONS = 4
_OF_A_MISSING_NAME = ("AttributeError", "ImportError", "ModuleNotFoundError", "TypeError")


def classify(
    base: CaseResult, head: CaseResult, has_own_references: bool, is_head_partial: bool
) -> Change:
    """Return how a case's result on HEAD differs from its result on BASE.

    If each side has its own reference, a change can also break or mend the run without graphs. If
    some changed files of HEAD did not run, an exception may only show that they are missing.
    """

    def is_judged(result: CaseResult) -> bool:
        has_ended_badly = isinstance(result.failure, Exceptional | Crash | TimeOut | NoReference)
        return result.has_verdict or (has_own_references and has_ended_badly)

    if not (is_judged(base) and is_judged(head) and (base.has_verdict or head.has_verdict)):
        return "unchecked"
    if head.status == "pass":
        return "same" if base.status == "pass" else "fixed"
    if base.status == "pass":
        lacks_name = getattr(head.failure, "exception", "") in _OF_A_MISSING_NAME
        return "unchecked" if is_head_partial and (lacks_name or not head.is_broken) else "new"
    is_no_worse = base.failure == head.failure and head.first_wrong <= base.first_wrong
    return "same" if is_no_worse else "changed"


class Pair(NamedTuple):
    """The results of one case on BASE and on HEAD."""

    case: Case
    """The case, without a version."""
    base: CaseResult
    head: CaseResult
    change: Change

    @property
    def failing(self) -> CaseResult:
        """The result that shows the change, which is that on BASE only for a fix."""
        return self.base if self.change == "fixed" else self.head

    @property
    def is_worth_showing(self) -> bool:
        """Whether the pair has a failure that the change may have caused, altered or mended."""
        if self.change == "unchecked":
            return self.head.is_broken or (self.base.has_verdict and self.head.failure is not None)
        return self.change != "same"

    @property
    def may_hide_a_failure(self) -> bool:
        """Whether HEAD fails in a way that neither shows a new defect nor rules one out."""
        is_open = self.base.status == "pass" or not self.head.is_broken
        is_obscured = self.change == "unchecked" and self.head.failure is not None and is_open
        return is_obscured or self.change == "changed"


def _why_no_verdict(pair: Pair) -> str:
    if pair.head.is_broken and pair.base.status == "pass":
        return " on HEAD, where the exception may come from the changed files that did not run."
    if pair.head.is_broken:
        return " on BASE, and failing on HEAD."
    side = " on HEAD" if pair.base.status != pair.head.status else ""
    return f"{side}: {pair.head.reason}"


class Example(NamedTuple):
    """A pair that stands for a group of cases whose results changed in the same way."""

    pair: Pair
    cases: int
    known: str = ""
    """A sentence that names the known defect which the failure matches, if any."""
    changed_line: str = ""
    """The changed line in which the failure on HEAD has its origin, as `PATH:LINE`, if any."""
    changed_file: str = ""
    """The changed file that defines the module in which it has its origin, if any."""


class ChangedLine(NamedTuple):
    """The first line of a changed statement."""

    path: str
    number: int
    text: str
    raises: bool
    is_removed: bool
    """Whether it is a line of BASE that HEAD lacks."""


class Side(NamedTuple):
    """BASE or HEAD. `search.projects.Version` describes the fields that it shares with this."""

    name: str
    what_runs: str
    not_running: list[str]
    """The changed files that did not run as this side has them."""
    advice: str
    is_misfit: bool


@dataclass
class Comparison:
    """The results of the same cases on two versions, and the changes that never ran."""

    base: Side
    head: Side
    axis: str
    """The axis on which the sides' names are values."""
    info: RunInfo
    pairs: list[Pair]
    not_run: int
    """The number of planned cases that did not finish on both sides."""
    changed_statements: int
    unreached: list[ChangedLine]
    untraced_files: list[str]
    """The files other than Python that differ between the sides as they ran."""
    shared_installation: str
    """The folder from which both sides import the project, if two environments share one."""
    has_own_references: bool
    """Whether the runs without graphs have different code on the two sides."""
    examples: list[Example]

    @property
    def counts(self) -> Counter[Change]:
        """The number of cases with each kind of change."""
        return Counter(pair.change for pair in self.pairs)

    @property
    def old_failures(self) -> list[CaseResult]:
        """The results on HEAD of the cases that fail in the same way on both sides."""
        return [p.head for p in self.pairs if p.change == "same" and p.head.status != "pass"]

    @property
    def doubtful(self) -> list[Pair]:
        """The unchecked cases that may have got worse, which are those that do not pass on HEAD."""
        return [p for p in self.pairs if p.change == "unchecked" and p.head.status != "pass"]

    @property
    def with_references(self) -> list[Pair]:
        """The cases whose numbers without graphs can be compared between the sides.

        There are none if both sides use the same code for their runs without graphs.
        """
        return [
            pair
            for pair in (self.pairs if self.has_own_references else ())
            if all(side.reference_digest and side.has_verdict for side in (pair.base, pair.head))
        ]

    @property
    def moved(self) -> list[Pair]:
        """The cases whose numbers without graphs differ between the sides."""
        return [
            p for p in self.with_references if p.base.reference_digest != p.head.reference_digest
        ]

    @property
    def gaps(self) -> list[Gap]:
        """Everything that was left unchecked, including the gaps of the cases on HEAD."""
        flaky = (gap for p in self.pairs for gap in p.base.gaps if gap.kind == "flaky case")
        return distinct(
            self._of_code(), self._of_cases(), *(p.head.gaps for p in self.pairs), flaky
        )

    def _of_code(self) -> Iterator[Gap]:
        partial = [side for side in (self.head, self.base) if side.not_running]
        if files := list(dict.fromkeys(file for side in partial for file in side.not_running)):
            advice = max(partial, key=lambda side: side.is_misfit).advice
            yield Gap(
                "changed files", f"These changed files did not run: {some_files(files)}. {advice}"
            )
        if folder := self.shared_installation:
            text = f"Both sides import the same installation, {folder}, so no change to it ran."
            yield Gap("changed files", f"{text} Install each version in its own environment.")
        if self.unreached:
            yield Gap("changed lines", f"{counted(len(self.unreached), 'changed line')} never ran.")
        if self.untraced_files:
            text = "These changed files are not Python, so it is not known which of their lines ran"
            yield Gap("changed lines", f"{text}: {some_files(self.untraced_files)}.")
        has_fp8 = any(p.case.quantized and p.head.has_verdict for p in self.pairs)
        if (self.changed_statements or self.untraced_files) and not has_fp8:
            remedy = " That needs a GPU." if self.info.engine == "cpu" else ""
            yield Gap("fp8", f"No case with FP8 reached a verdict.{remedy}")

    def _of_cases(self) -> Iterator[Gap]:
        if self.moved:
            text = f"The eager numbers moved in {counted(len(self.moved), 'case')}."
            yield Gap("moved numbers", f"{text} Nothing here shows that the new ones are right.")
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
    def lacks_build(self) -> bool:
        """Whether changed Python did not run, because it does not fit the installed extension."""
        misfits = (side for side in (self.base, self.head) if side.is_misfit)
        return any(file.endswith(".py") for side in misfits for file in side.not_running)

    @property
    def is_inconclusive(self) -> bool:
        """Whether a new failure could have gone unseen."""
        return (
            any(pair.may_hide_a_failure for pair in self.pairs)
            or bool(self.not_run)
            or self.lacks_build
            or not any(pair.head.has_verdict for pair in self.pairs)
        )
