"""What went wrong with a case, as data. Sentences are made from it in `judge.wording`."""

from dataclasses import dataclass, field
from typing import Any, Literal, cast, get_args

TensorKind = Literal["param_grad", "input_grad", "output", "state", "weight"]
Run = Literal["eager", "graphed", "second eager"]
FailureKind = Literal[
    "wrong numbers",
    "unstable",
    "no reference",
    "no replay",
    "freed memory",
    "raised",
    "host read",
    "emulation gap",
    "usage",
    "no step",
    "other start",
    "other steps",
    "other training",
    "time-out",
    "crash",
]
Symptom = Literal[
    "lost",
    "miscounted",
    "foreign",
    "stale",
    "scaled",
    "overwritten",
    "surplus",
    "wrong type",
    "advanced",
    "hooks",
    "frozen Python",
    "erratic",
    "knock-on",
    "wrong values",
]
Mistake = Literal[
    "autocast cache",
    "rebound weights",
    "dropped gradient",
    "aliased gradient",
    "sample without gradient",
    "rebound input",
    "frozen hyperparameter",
    "captured without autocast",
    "advanced buffer",
    "freed tensor",
    "repeated draw",
]
"""The usual mistakes in a script, in the order in which one explains the signs of the next."""
CAUSES = (
    *get_args(Mistake),
    *(f"{kind} {symptom}" for kind in get_args(TensorKind) for symptom in get_args(Symptom)),
    *get_args(Symptom),
    *get_args(FailureKind),
)
"""What a config's `cause` may be, besides `graphed` and the name of an exception."""
_NOT_THE_GRAPHS = (
    *("unstable", "no reference", "usage", "emulation gap"),
    *("no step", "other start", "other steps", "other training"),
)


def plain(cause: str) -> str:
    return " ".join(cause.lower().replace("_", " ").replace("-", " ").split())


def _detail(default: object) -> Any:
    return field(default=default, compare=False)


@dataclass(frozen=True)
class Failure:
    """Two failures are equal if the cases fail in the same way, wherever and however badly."""

    kind: FailureKind
    tensor_kind: TensorKind | None = None
    """With `symptom`, for wrong numbers: the tensor that is to blame."""
    symptom: Symptom | None = None
    mistake: Mistake | None = None
    """Where the script shows one that accounts for the wrong numbers."""
    run: Run | None = None
    """The run that raised, crashed or hung."""
    exception: str = ""
    """The name of its class."""

    step: int = _detail(0)
    rank: int = _detail(0)
    tensor: str = _detail("")
    place: str = _detail("")
    """A file's name and a line's number."""
    text: str = _detail("")
    """Words that are not ours: an exception's message, or a line of source."""
    subject: str = _detail("")
    """What a mistake was made with, in the script's own words."""
    amount: float | None = _detail(None)
    """The knock-on effects of wrong numbers, the largest drift of an unstable case, the bytes
    of freed memory, the calls that replayed nothing, the seconds of a time-out, the exit code of
    a crash, or the steps that the eager run of a script took."""
    only_state: bool = _detail(False)
    """For wrong numbers: whether the gradients and the trained weights are equal throughout."""

    @property
    def cause(self) -> str:
        """The label in reports."""
        if self.kind == "wrong numbers":
            return self.mistake or f"{self.tensor_kind} {self.symptom}"
        return f"{self.run or ''} {self.exception}".strip() if self.kind == "raised" else self.kind

    @property
    def concerns_graphs(self) -> bool:
        """Whether it says anything about the graphs, so that a config may expect it."""
        return self.kind not in _NOT_THE_GRAPHS and self.run in (None, "graphed")

    def has_cause(self, cause: str) -> bool:
        """Return whether it has this label, or this symptom or kind alone."""
        return plain(cause) in map(plain, (self.cause, self.symptom or self.kind, self.kind))

    @classmethod
    def from_cause(cls, cause: str) -> "Failure | None":
        """Return the failure with this label, for a stored report that holds no more."""
        if not cause:
            return None
        if cause in get_args(FailureKind):
            return cls(cast(FailureKind, cause))
        if cause in get_args(Mistake):
            return cls("wrong numbers", mistake=cast(Mistake, cause))
        tensor_kind, _, symptom = cause.partition(" ")
        if tensor_kind in get_args(TensorKind):
            return cls("wrong numbers", cast(TensorKind, tensor_kind), cast(Symptom, symptom))
        run, _, exception = cause.rpartition(" ")
        return cls("raised", run=cast(Run, run) or None, exception=exception)
