"""Plain results: what workers send, journals store and reports show."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from enum import IntEnum
from functools import cache
from typing import Any, Literal, NamedTuple

from .case import COUNTS, Expectation, Planned
from .catalog import DEFAULT_WORKLOAD, load_workload
from .explanation import Explanation
from .failure import Failure, TensorKind, WrongNumbers, failure_from_cause, failure_from_json
from .gaps import Gap, distinct, gaps_from_json
from .origin import Origin

FORMAT_VERSION = 3
OVERWRITTEN = "overwritten after it was returned"
"""How the diagnosis of a tensor begins if it was seen to change after a graph returned it."""
AT_END = "@end"
"""The suffix of a tensor's name for its value when a program ends."""
LOGGED = "logged at "
"""The prefix, before `FILE:LINE`, of the name of a value that a script reads to the host."""

Status = Literal["pass", "fail", "unstable", "error", "skipped", "xfail", "xpass"]
TensorStatus = Literal["ok", "mismatch", "nan", "missing"]

WORST_FIRST: tuple[Status, ...] = ("fail", "xpass", "error", "unstable", "xfail", "pass", "skipped")
TROUBLE: tuple[Status, ...] = ("fail", "xpass", "error", "unstable")


class ExitCode(IntEnum):
    """The exit status of a `gradcheck` command."""

    VERIFIED = 0
    FAILED = 1
    """A case is `fail` or `xpass`."""
    USAGE = 2
    """Bad flags or config, or a machine that cannot do what was asked."""
    INCONCLUSIVE = 3
    """No failure, but an `error`, an `unstable`, an incomplete run, or nothing compared."""


def exit_code(statuses: Iterable[Status], complete: bool) -> ExitCode:
    """Return the exit status for a run's case statuses. `complete` means that every case ran."""
    seen = set(statuses)
    if seen & {"fail", "xpass"}:
        return ExitCode.FAILED
    if not complete or seen & {"error", "unstable"} or not seen & {"pass", "xfail"}:
        return ExitCode.INCONCLUSIVE
    return ExitCode.VERIFIED


class TensorRow(NamedTuple):
    """One tensor at one step. The errors are None where no finite number describes them."""

    step: int
    tensor: str
    kind: TensorKind
    status: TensorStatus = "ok"
    max_abs_error: float | None = 0.0
    rel_error: float | None = 0.0
    diagnosis: str = ""
    eager_nan: int = 0
    eager_inf: int = 0
    graphed_nan: int = 0
    graphed_inf: int = 0
    rank: int = 0


class Compared(NamedTuple):
    """A tensor that was compared, with the range of steps in which it was."""

    name: str
    kind: TensorKind
    last_step: int
    rank: int = 0
    first_step: int = 1


@dataclass(frozen=True, slots=True)
class CaseResult:
    """The verdict on one case, with the evidence for it."""

    case: str
    status: Status
    reason: str = ""
    """The failure in words, or why the case was skipped, or a remark on a pass."""
    settings: dict[str, Any] = field(default_factory=dict)
    failure: Failure | None = None
    explanation: Explanation | None = None
    """The failure in parts. Reports of formats 1 and 2 have none."""
    tensors: list[Compared] = field(default_factory=list)
    """The compared tensors, in the order in which the run produced them."""
    differences: list[TensorRow] = field(default_factory=list)
    """The rows that are not exactly equal. All other rows follow from `tensors`."""
    listed_steps: list[int] = field(default_factory=list)
    """The steps that have rows, or empty if all do. Unlisted steps were compared too."""
    ranks: int = 1
    replays: dict[str, int] | None = None
    """The number of replays by layer and direction.

    None if the graphed run did not finish, and in format 1.
    """
    capability: int | None = None
    """The GPU's major compute capability."""
    reference_digest: str = ""
    """A hash of the reference's numbers, by which `diff` sees whether a change has moved them."""
    traceback: str = ""
    seconds: float = 0.0
    position: int = 0
    expected: str = ""
    """The config's reason, if it expects this case to fail."""
    gaps: list[Gap] = field(default_factory=list)
    """What the verdict does not cover. The reason of a pass ends with their texts."""
    file_protection: str = ""
    """For a program: how the user's files were protected, as `protection.Method` names it."""
    attempted_writes: dict[str, str] = field(default_factory=dict)
    """For each path that a program wrote: `created`, `changed` or `removed`."""

    losses: list[tuple[int, float | None, float | None]] = field(default_factory=list)
    """For a failing program: steps, each with its eager and its graphed loss, where finite."""

    def with_gaps(self, gaps: Iterable[Gap]) -> "CaseResult":
        """Return the result with these gaps too, whose texts are added to its reason."""
        new = [gap for gap in distinct(gaps) if gap not in self.gaps]
        reason = " ".join([self.reason, *(gap.text for gap in new)]).strip()
        return replace(self, reason=reason, gaps=[*self.gaps, *new])

    @property
    def cause(self) -> str:
        """The label of the failure, or an empty string if there is none."""
        return self.failure.cause if self.failure else ""

    @property
    def is_broken(self) -> bool:
        """Whether the case failed in a way that can be blamed on the graphs."""
        return self.failure is not None and self.failure.concerns_graphs

    @property
    def has_verdict(self) -> bool:
        """Whether the result says that the graphs work, or that they do not."""
        return self.status == "pass" or self.is_broken

    @property
    def location(self) -> str:
        """The line to look at first, as `FILE:LINE`, or an empty string."""
        return self.failure.place if self.failure else ""

    @property
    def origin(self) -> Origin | None:
        """The first module and operation that go wrong, if the probes have found them."""
        return self.failure.origin if isinstance(self.failure, WrongNumbers) else None

    def explained(self) -> tuple[Explanation, str]:
        """Return the explanation, and what the reason says besides."""
        if self.explanation and self.reason.startswith(self.explanation.paragraph):
            return self.explanation, self.reason.removeprefix(self.explanation.paragraph).strip()
        return Explanation(self.reason), ""

    @property
    def cell(self) -> tuple[Any, ...] | None:
        """The chunks, microbatches and layers, if any, that place the case in a report's table."""
        counts = tuple(self.settings.get(name) for name in COUNTS)
        return None if None in counts else counts

    @property
    def first_wrong(self) -> set[tuple[int, str, str, int]]:
        """The step, name, kind and rank of each tensor that is wrong in the first wrong step."""
        wrong = self.wrong
        return {(*row[:3], row.rank) for row in wrong if row.step == wrong[0].step}

    @property
    def overwrites_gradients(self) -> bool:
        """Whether a parameter's gradient was seen being overwritten in the first wrong step."""
        wrong = self.wrong
        return any(
            row.kind == "param_grad" and row.diagnosis.startswith(OVERWRITTEN)
            for row in wrong
            if row.step == wrong[0].step
        )

    @property
    def steps(self) -> Sequence[int]:
        """The steps that have rows."""
        last = max((tensor.last_step for tensor in self.tensors), default=0)
        return self.listed_steps or range(1, last + 1)

    @property
    def row_count(self) -> int:
        """The number of rows that `rows` yields."""
        steps = self.steps
        return sum(
            bisect_right(steps, tensor.last_step) - bisect_left(steps, tensor.first_step)
            for tensor in self.tensors
        )

    def rows(self) -> Iterator[TensorRow]:
        """Yield a row for each compared tensor in each listed step, equal ones included."""
        different = {(row.step, row.tensor, row.kind, row.rank): row for row in self.differences}
        for step in self.steps:
            for name, kind, last_step, rank, first_step in self.tensors:
                if first_step <= step <= last_step:
                    row = different.get((step, name, kind, rank))
                    yield row or TensorRow(step, name, kind, rank=rank)

    @property
    def wrong(self) -> list[TensorRow]:
        """The rows whose difference is not within the tolerance."""
        return [row for row in self.differences if row.status != "ok"]

    def worst_parameters(self, most: int) -> list[TensorRow]:
        """Return up to `most` of the worst parameter rows of the first step that has any.

        Later steps are left out, because their errors follow from that step's.
        """
        rows = [row for row in self.wrong if row.kind in ("param_grad", "weight")] or self.wrong
        first = [row for row in rows if (row.step, row.kind) == (rows[0].step, rows[0].kind)]
        return sorted(first, key=self._prominence, reverse=True)[:most]

    def _prominence(self, row: TensorRow) -> tuple[bool, bool, float]:
        measured = row.status != "mismatch" or row.max_abs_error is not None
        return self.failure is None or row.rank == self.failure.rank, measured, severity(row)

    def placed(self, planned: Planned) -> "CaseResult":
        """Return the result with its position in the run, and the config's expectation applied."""
        result, expected = replace(self, position=planned.position), planned.expected
        if expected is None:
            return result
        if expected.capabilities and self.capability not in (None, *expected.capabilities):
            return result
        result = replace(result, expected=expected.reason)
        if self.status == "pass":
            reason = f"It passed, but the config expects: {expected.reason}"
            return replace(result, status="xpass", reason=reason)
        if self._fails_as(expected):
            return replace(result, status="xfail")
        if (
            self.failure
            and expected.causes
            and not any(map(self.failure.has_cause, expected.causes))
        ):
            other = f"The config expects {' or '.join(expected.causes)}, and this is {self.cause}."
            return replace(result, reason=f"{self.reason} {other}")
        return result

    def _fails_as(self, expected: Expectation) -> bool:
        failure = self.failure
        if failure is None or not failure.concerns_graphs or expected.raises not in self.reason:
            return False
        if expected.causes:
            return any(map(failure.has_cause, expected.causes))
        return self.status == ("error" if expected.raises else "fail")

    def to_json(self) -> dict[str, Any]:
        """Return the result as the journal stores it."""
        data = {field.name: getattr(self, field.name) for field in fields(self)}
        failure = self.failure and self.failure.to_json()
        explanation = self.explanation and asdict(self.explanation)
        gaps = list(map(asdict, self.gaps))
        return data | {"failure": failure, "explanation": explanation, "gaps": gaps}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "CaseResult":
        """Read a result from a journal of this format or an earlier one."""
        if data["status"] not in WORST_FIRST or not data["settings"].keys() >= set(COUNTS):
            raise ValueError(f"the status or settings of {data['case']} are not valid")
        if "failure" in data:
            failure = data["failure"] and failure_from_json(data["failure"])
        else:  # format 1, which has only the label
            failure = failure_from_cause(data["cause"])
        typed = {
            "failure": failure,
            "explanation": data.get("explanation") and Explanation.from_json(data["explanation"]),
            "losses": list(map(tuple, data.get("losses", ()))),
            "settings": _default_settings() | data["settings"],
            "tensors": [Compared(*tensor) for tensor in data["tensors"]],
            "differences": [TensorRow(*row) for row in data["differences"]],
            "gaps": gaps_from_json(data.get("gaps", ())),
        }
        return cls(**{name: value for name, value in data.items() if name != "cause"} | typed)


@cache
def _default_settings() -> dict[str, Any]:
    """Return the defaults for axes that were added after a stored result was written."""
    settings: dict[str, Any] = load_workload(DEFAULT_WORKLOAD).case_type().settings()
    return settings


def severity(row: TensorRow) -> float:
    """Return a row's relative error for sorting. An unmeasured error counts as infinite."""
    return float("inf") if row.rel_error is None else row.rel_error


@dataclass(frozen=True)
class RunInfo:
    """What ran, and where. It is stored as `run.json` and as the first line of the journal."""

    engine: str
    device: str
    versions: dict[str, str]
    graph_sources: dict[str, str]
    """The SHA-256 of each `graph.py`, or of its package if all of that ran."""
    model_files: dict[str, str]
    environment: dict[str, str]
    """The variables that change what TE computes."""
    planned: int = 0
    grid: str = ""
    """A digest of the whole grid, which shows whether shards belong together."""
    shards: list[str] = field(default_factory=list)
    """The shards that these results cover, such as `1/3`; none for a whole grid."""
    settings: dict[str, Any] = field(default_factory=dict)
    started: str = ""
    missing_shards: list[str] = field(default_factory=list)
    cases: list[str] = field(default_factory=list)
    """The id of each planned case. The run is complete when each has a result."""
    command: str = ""
    folder: str = ""
    """The working directory, to which the paths in commands and in ids are relative."""
    unchecked: list[str] = field(default_factory=list)
    """For each graph source, a sentence on its changed files that did not run."""
    unchecked_flags: dict[str, str] = field(default_factory=dict)
    """The flags of a user's job that the scaled-down job drops, each with the reason."""
    not_checked: list[Gap] = field(default_factory=list)
    """The gaps that follow neither from the two fields above nor from a result."""
    file_protection: str = ""
    attempted_writes: dict[str, str] = field(default_factory=dict)
    """As in `CaseResult`.

    This field and `file_protection` are set only when reports are read back without their journal.
    """
    remarks: list[str] = field(default_factory=list)
    strict: bool = False
    format_version: int = FORMAT_VERSION

    @property
    def gaps(self) -> list[Gap]:
        """The gaps of the run as a whole."""
        return distinct(
            (Gap("changed files", text) for text in self.unchecked),
            (Gap("flag", f"{flag}: {why}") for flag, why in self.unchecked_flags.items()),
            self.not_checked,
        )

    def to_json(self) -> dict[str, Any]:
        """Return the run's description as `run.json` stores it."""
        return vars(self) | {"not_checked": list(map(asdict, self.not_checked))}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "RunInfo":
        """Read the head of a journal or a run.json, of this format or an earlier one."""
        known = {field.name: data[field.name] for field in fields(cls) if field.name in data}
        gaps = gaps_from_json(data.get("not_checked", ()))
        # Skipped cases are counted anew from the results, which a merge may add to.
        known["not_checked"] = [gap for gap in gaps if gap.kind != "skipped cases"]
        return cls(**known)

    def differences(self, other: "RunInfo") -> list[str]:
        """Return the differences in set-up that make the results of two runs incomparable."""
        found = [
            f"{name} ({getattr(self, name)} and {getattr(other, name)})"
            for name in ("engine", "device")
            if getattr(self, name) != getattr(other, name)
        ]
        # A journal can be resumed by a later release of the harness.
        ours = {name: own for name, own in self.versions.items() if name != "gradcheck_harness"}
        shared = {name: other.versions.get(name, own) for name, own in ours.items()}
        for mine, theirs in (ours, shared), (self.environment, other.environment):
            found += [
                f"{key} ({mine.get(key, 'unset')} and {theirs.get(key, 'unset')})"
                for key in sorted({*mine, *theirs})
                if mine.get(key) != theirs.get(key)
            ]
        for label, mine, theirs in (
            ("code", self.graph_sources, other.graph_sources),
            ("model file", self.model_files, other.model_files),
        ):
            found += [f"the {label} of {k}" for k in mine if theirs.get(k, mine[k]) != mine[k]]
        return found

    def joined(self, other: "RunInfo") -> "RunInfo":
        """Return this run's description merged with that of another part of the same run."""
        devices = {*self.device.split(" and "), *other.device.split(" and ")}
        return replace(
            self,
            device=" and ".join(sorted(devices)),
            versions=other.versions | self.versions,
            unchecked_flags=self.unchecked_flags | other.unchecked_flags,
            graph_sources=self.graph_sources | other.graph_sources,
            model_files=self.model_files | other.model_files,
            unchecked=list(dict.fromkeys(self.unchecked + other.unchecked)),
            not_checked=distinct(self.not_checked, other.not_checked),
            file_protection=self.file_protection or other.file_protection,
            attempted_writes=self.attempted_writes | other.attempted_writes,
            remarks=list(dict.fromkeys(self.remarks + other.remarks)),
        )

    def planning(self, cases: Iterable[str]) -> "RunInfo":
        """Return a copy whose planned cases are these ids."""
        ids = list(dict.fromkeys(cases))
        return replace(self, cases=ids, planned=len(ids))

    @property
    def provenance(self) -> str:
        """A sentence that says when the run started, and by which command."""
        return f"Started {self.started}" + (f" by: {self.command}" if self.command else "")

    @property
    def engine_note(self) -> str:
        """A note that says which engine ran, and what that engine can check."""
        if not self.graph_sources:  # No case has one, as with scripts.
            if self.engine == "cuda":
                return f"CUDA engine: real graphs on {self.device}."
            return (
                "CPU engine: emulated graphs. It checks the loop, not a GPU's kernels or streams."
            )
        if self.engine == "cuda":
            te = self.versions.get("transformer_engine", "")
            return f"CUDA engine: real graphs on {self.device}, Transformer Engine {te} kernels."
        return (
            "CPU engine: real graph.py on emulated graphs. It checks that file, not TE's kernels."
        )

    @property
    def notes(self) -> list[str]:
        """The remarks, the gaps and the engine's note, as lines to print after a result."""
        return [*self.remarks, *(gap.text for gap in self.gaps), self.engine_note]
