"""What went wrong with a case, as data, with a class for each kind. `wording` makes sentences."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, ClassVar, Literal, cast, get_args

from .origin import Origin
from .reference import GRAPHED

TensorKind = Literal["param_grad", "input_grad", "output", "state", "weight"]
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
    "overwritten output",
    "host draw",
    "frozen number",
    "frozen branch",
    "frozen mode",
    "captured scheduler",
    "missing update",
    "overwritten gradient",
    "no gradient",
    "second forward",
    "captured unscale",
    "other stream",
    "missing wait",
]
"""The common mistakes in a script. An earlier one can cause the symptoms of a later one."""
NoOrigin = Literal["changed", "vanished", "unprobed", "no difference"]
"""Why the probes found no origin.

With them, the wrong values `changed` or `vanished`. A run is `unprobed` if it raised under them,
gave other eager numbers, or was too long for their log.
"""


def _detail(default: object) -> Any:
    """Declare a field that does not count when two failures are compared."""
    return field(default=default, compare=False)


@dataclass(frozen=True, kw_only=True)
class Failure:
    """The base class of all failures.

    Two failures are equal if they are of the same kind and cause. Their place and size do not
    count.
    """

    kind: ClassVar[str]
    is_about_graphs: ClassVar[bool] = True

    run: str | None = None
    """The name of the run that went wrong, if only one did."""
    rank: int = _detail(0)
    place: str = _detail("")
    """The line to look at, as `FILE:LINE`, if one is known."""
    setting: str = _detail("")
    """The setting that causes the failure without any graph, though it promises equal numbers."""
    cleared_settings: str = _detail("")
    """The settings of that kind that the case has, if they were shown to change nothing."""

    @property
    def cause(self) -> str:
        """The label that reports show for this failure."""
        return self.kind

    @property
    def concerns_graphs(self) -> bool:
        """Whether the failure says anything about the graphs, so that a config may expect it."""
        return self.is_about_graphs and self.run in (None, GRAPHED.name)

    def has_cause(self, cause: str) -> bool:
        """Return whether a config's `cause` matches this failure's label, symptom or kind."""
        return plain(cause) in map(
            plain, (self.cause, getattr(self, "symptom", "") or "", self.kind)
        )

    def to_json(self) -> dict[str, Any]:
        """Return the failure as the journal stores it."""
        return {"kind": self.kind, **asdict(self)}


@dataclass(frozen=True, kw_only=True)
class WrongNumbers(Failure):
    """The graphed run differs from the reference, and the reference is repeatable."""

    kind = "wrong numbers"
    tensor_kind: TensorKind | None = None
    symptom: Symptom | None = None
    mistake: Mistake | None = None
    """A common mistake that explains the difference. `place` is then the line that makes it."""
    origin: Origin | None = field(default=None, compare=False)
    no_origin: NoOrigin | None = field(default=None, compare=False)
    is_origin_tolerated: bool = _detail(False)
    """Whether the origin is that of an earlier difference, which is within the tolerance."""
    step: int = _detail(0)
    tensor: str = _detail("")
    only_state: bool = _detail(False)
    """Whether the gradients and the trained weights are equal throughout."""
    subject: str = _detail("")
    """The object that the mistake concerns, named as the script names it."""
    source_line: str = _detail("")
    other_draws: bool = _detail(False)
    """Whether the runs had drawn different random numbers by the first difference."""
    is_of_te_graphs: bool = _detail(False)
    """Whether a script makes its graphs with TE's function."""
    other_tracker: bool = _detail(False)
    """Whether the runs differed until then only in the RNG tracker that graphs need."""

    @property
    def cause(self) -> str:
        return self.mistake or f"{self.tensor_kind} {self.symptom}"

    def has_cause(self, cause: str) -> bool:
        """Also accept the label that this failure has when its mistake is not known."""
        return super().has_cause(cause) or plain(cause) == plain(
            f"{self.tensor_kind} {self.symptom}"
        )


@dataclass(frozen=True, kw_only=True)
class Unstable(Failure):
    """Two runs of the reference differ from each other."""

    kind, is_about_graphs = "unstable", False
    step: int = _detail(0)
    """The first step that differs, or 0 if the runs differ before the first step."""
    tensor: str = _detail("")
    tensor_kind: TensorKind | None = field(default=None, compare=False)
    first_drift: float | None = _detail(None)
    largest_drift: float | None = _detail(None)
    """The largest relative error in all measured steps, if it is finite.

    `first_drift` is the same for the first step that differs.
    """
    unseeded_lines: str = _detail("")


@dataclass(frozen=True, kw_only=True)
class NoReference(Failure):
    """The reference is not finite, or has no gradient, so agreeing with it proves nothing."""

    kind, is_about_graphs = "no reference", False
    step: int = _detail(0)
    not_finite: str = _detail("")
    """The first tensor that is not finite. Empty if the fault is that all gradients are zero."""


@dataclass(frozen=True, kw_only=True)
class NoReplay(Failure):
    """The graphed run, or a part of it, replayed no graph that affects the results."""

    kind = "no replay"
    part: str = _detail("")
    eager_calls: int = _detail(0)
    """How often that part ran without a graph."""
    unrelated_site: str = _detail("")
    """The line that captured graphs which were replayed but affect nothing."""
    gpu_queries: str = _detail("")
    """The lines that call `torch.cuda.is_available()`, if graphs are emulated."""


@dataclass(frozen=True, kw_only=True)
class UseAfterFree(Failure):
    """A graph uses a tensor that has been freed. `place` is the line that freed it."""

    kind = "freed memory"
    size: int | None = _detail(None)
    """The tensor's size in bytes."""
    tensor: str = _detail("")
    used_at: str = _detail("")


@dataclass(frozen=True, kw_only=True)
class Exceptional(Failure):
    """A run raised an exception."""

    kind = "raised"
    exception: str = ""
    """The name of the exception's class."""
    message: str = _detail("")

    @property
    def cause(self) -> str:
        return f"{self.run or ''} {self.exception}".strip()


@dataclass(frozen=True, kw_only=True)
class RerunRaised(Failure):
    """Captured code raised only when it was run again. `place` is the line that raised."""

    kind, is_about_graphs = "rerun raised", False
    capture: str = _detail("")
    """The line of the capture."""
    exception: str = ""
    message: str = _detail("")


@dataclass(frozen=True, kw_only=True)
class NoGradient(Failure):
    """A graph computes with parameters that never get a gradient. `place` is its capture."""

    kind = "no gradient"
    parameters: str = _detail("")
    source_line: str = _detail("")


@dataclass(frozen=True, kw_only=True)
class HostRead(Failure):
    """Captured code waits for the device."""

    kind = "host read"
    source_line: str = _detail("")


@dataclass(frozen=True, kw_only=True)
class NotEmulated(Failure):
    """The case uses something that the CPU engine cannot emulate."""

    kind, is_about_graphs = "emulation gap", False
    feature: str = _detail("")


@dataclass(frozen=True, kw_only=True)
class Unusable(Failure):
    """The input or the machine does not allow the check."""

    kind, is_about_graphs = "usage", False
    message: str = _detail("")
    """The complete message, which names the cause and the fix."""


@dataclass(frozen=True, kw_only=True)
class NoStep(Failure):
    """A run took no training step."""

    kind, is_about_graphs = "no step", False
    reference_steps: int = _detail(0)
    """How many steps the first run took, if the failing run is a later one."""


@dataclass(frozen=True, kw_only=True)
class OtherStart(Failure):
    """The runs start from different weights."""

    kind, is_about_graphs = "other start", False
    tensor: str = _detail("")
    resumed_after: int = _detail(0)
    """If a later run starts from the first run's weights: the step that produced them."""


@dataclass(frozen=True, kw_only=True)
class OtherSteps(Failure):
    """The runs agree, but one takes more steps."""

    kind, is_about_graphs = "other steps", False
    reference_steps: int = _detail(0)
    graphed_steps: int = _detail(0)


@dataclass(frozen=True, kw_only=True)
class OtherTraining(Failure):
    """The runs differ before any graph is captured, or a line makes them different trainings."""

    kind, is_about_graphs = "other training", False
    tensor_kind: TensorKind | None = None
    tensor: str = _detail("")
    step: int = _detail(0)
    optimizer_settings: str = _detail("")
    """The optimizer settings that differ, each with its value in both runs."""
    is_changed_later: bool = _detail(False)
    """Whether `place` changes those settings during training. Otherwise it builds the optimizer."""
    scheduler: str = _detail("")
    """The class and the place of the optimizer's scheduler."""
    drawn_from: str = _detail("")
    """The generator or the loader from which only `run` draws at `place`."""
    is_counter: bool = _detail(False)
    """Whether `drawn_from` is an integer, such as a position in the data."""
    source_line: str = _detail("")


@dataclass(frozen=True, kw_only=True)
class TimeOut(Failure):
    """A run took too long."""

    kind = "time-out"
    seconds: float = _detail(0.0)
    steps_taken: int = _detail(0)


@dataclass(frozen=True, kw_only=True)
class Crash(Failure):
    """A process ended without an exception."""

    kind = "crash"
    exit_code: int | None = _detail(None)
    """Negative for a signal, and None if it is not known."""


_BY_KIND = {kind.kind: kind for kind in Failure.__subclasses__()}
CAUSES = (
    *get_args(Mistake),
    *(f"{kind} {symptom}" for kind in get_args(TensorKind) for symptom in get_args(Symptom)),
    *get_args(Symptom),
    *_BY_KIND,
)
"""What a config's `cause` may be, besides `graphed` followed by the name of an exception."""
_IN_FORMAT_2 = {
    "amount": "largest_drift eager_calls size reference_steps seconds exit_code",
    "text": "source_line unseeded_lines message feature",
    "step": "resumed_after graphed_steps steps_taken",
    "tensor": "not_finite part",
    "subject": "optimizer_settings",
}
"""Maps each generic field of journal format 2 to the named fields that it stands for."""


def plain(cause: str) -> str:
    """Return a cause in lower case and with spaces, so that its spellings compare equal."""
    return " ".join(cause.lower().replace("_", " ").replace("-", " ").split())


def failure_from_json(data: dict[str, Any]) -> Failure:
    """Return the failure that a journal of format 2 or later holds."""
    kind, values = _BY_KIND[data["kind"]], dict(data)
    for old, names in _IN_FORMAT_2.items() if "amount" in data else ():
        values |= {name: data[old] for name in names.split() if data[old] is not None}
    if values.get("origin"):
        values["origin"] = Origin.from_json(values["origin"])
    return kind(**{f.name: values[f.name] for f in fields(kind) if f.name in values})


def failure_from_cause(cause: str) -> Failure | None:
    """Return the failure with this label, for a stored report that holds only the label."""
    tensor_kind, _, symptom = cause.partition(" ")
    if not cause or cause in _BY_KIND:
        return _BY_KIND[cause]() if cause else None
    if cause in get_args(Mistake):
        return WrongNumbers(mistake=cast(Mistake, cause))
    if tensor_kind in get_args(TensorKind):
        return WrongNumbers(tensor_kind=cast(Any, tensor_kind), symptom=cast(Symptom, symptom))
    run, _, exception = cause.rpartition(" ")
    return Exceptional(run=run or None, exception=exception)
