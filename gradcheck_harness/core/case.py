"""Cases and planned cases. Each workload has a subclass of `Case` with its own axes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any, ClassVar, TypeVar

from .axis import Axis, axis, fewer, never
from .catalog import DEFAULT_WORKLOAD, WORKLOADS, all_axes
from .errors import UsageError
from .limits import MAX_STEPS
from .values import FRACTION, choice, whole

Change = dict[str, Any]
"""New values for some axes of a case."""
COUNTS = ("chunks", "microbatches", "layers")
"""The axes that head an id, and by which reports lay out a grid, in the cases that have them."""
_Self = TypeVar("_Self", bound="Case")


class Misfit(UsageError):
    """Two axis values are incompatible, such as rank 3 and a pipeline of 2 ranks."""


@dataclass(frozen=True, slots=True)
class Case:
    """One value on each axis of a workload. Build one with `workload.make_case`.

    Ids leave out defaults. So a default never changes, and a new axis defaults to the behaviour
    that came before it.
    """

    axis_order: ClassVar[str] = ""
    """The axes that come first in an id. The rest follow in the order of their declaration."""

    steps: int = axis(
        3,
        whole(1, MAX_STEPS),
        "size",
        "Training steps",
        details="Each ends with an update. See [long runs](engines.md#long-runs). Unless it is "
        "set, Megatron takes 5 and a script runs to its end",
        draws=(2, 4),
        shrinks=lambda c: fewer(c.steps),
    )
    seed: int = axis(
        0,
        whole(0, 2**32 - 1),
        "size",
        "Seed of weights, data and random orders",
        draws=range(1, 1000),
        always_drawn=True,
    )
    tolerance: float = axis(
        0.0,
        FRACTION,
        "size",
        "Relative error allowed per tensor; 0 compares exactly",
        details="See [own layers](own-layers.md#tolerance)",
        shrinks=never,
    )
    workload: str = axis(
        DEFAULT_WORKLOAD,
        choice(*WORKLOADS),
        "feature",
        "What trains",
        details="See the [glossary](glossary.md)",
        draws=(),
        shrinks=never,
        escapes=(),
    )

    @classmethod
    @cache
    def axes(cls) -> dict[str, Axis]:
        """Return this type's axes by name, in the order that they have in an id."""
        declared = {f.name: f.metadata["axis"] for f in fields(cls) if "axis" in f.metadata}
        return {name: declared[name] for name in (*cls.axis_order.split(), *declared)}

    @classmethod
    def from_values(cls: type[_Self], values: Mapping[str, Any]) -> _Self:
        """Return the one canonical case with these values, or raise `UsageError`.

        An axis that has no effect on the case is put at its default.
        """
        case = cls(**values)
        idle = {name: cls.axes()[name].default for name in values if not case.is_affected_by(name)}
        return replace(case, **idle) if idle else case

    def is_affected_by(self, name: str) -> bool:
        """Return whether an axis, which may be another workload's, has any effect on this case."""
        declared = self.axes().get(name)
        return declared is not None and (declared.applies is None or declared.applies(self))

    def value(self, name: str) -> Any:
        """Return the case's value on an axis, or the default for another workload's axis."""
        return getattr(self, name, all_axes()[name].default)

    def settings(self) -> dict[str, Any]:
        """Return the value of every axis for reports, with None for axes that have no effect."""
        return {n: self.value(n) if self.is_affected_by(n) else None for n in all_axes()}

    def changed(self: _Self, change: Change) -> _Self | None:
        """Return the case with the change applied, or None if that is the same or cannot run."""
        values = {name: change.get(name, getattr(self, name)) for name in self.axes()}
        try:
            result = self.from_values(values)
        except UsageError:
            return None
        return None if result == self or result.why_refused() else result

    def with_source(self: _Self, name: str) -> _Self:
        """Return the same case with another graph source. The case must have a `source`."""
        change: Change = {"graph_source": name}
        return replace(self, **change)

    def why_refused(self) -> str | None:
        """Return why running the case would misuse the code under test on any device, or None."""
        rules = (rule for declared in self.axes().values() for rule in declared.refuses.items())
        return next((reason for reason, holds in rules if holds(self)), None)

    def why_gpu(self) -> str | None:
        """Return why the CPU engine cannot run the case, or None."""
        reasons = (
            reason.format(value=getattr(self, name))
            for name, declared in self.axes().items()
            for reason, holds in declared.needs_gpu.items()
            if holds(self)
        )
        return next(reasons, None)

    def id_values(self) -> dict[str, Any]:
        """Return the values that appear in the case's id, which are those off their defaults."""
        values = {name: getattr(self, name) for name in self.axes()}
        return {name: v for name, v in values.items() if v != self.axes()[name].default}

    def leaps(self, first_wrong_step: int) -> Iterator[Change]:
        """Yield the large changes that shrinking tries first, to make its later trials cheap."""
        yield {"steps": min(self.steps, first_wrong_step)}

    def pass_order(self) -> tuple[float, ...] | None:
        """Return the forward and backward passes of one step, if the harness decides them."""
        return None

    @property
    def source(self) -> str | None:
        """The name of the case's graph source, which is a graph.py or a whole TE, if it has one."""
        return self.value("graph_source") if self.is_affected_by("graph_source") else None

    @property
    def loaded_code(self) -> str:
        """The name of the code, besides torch and TE, that must load before the case can run."""
        return ""

    @property
    def quantized(self) -> bool:
        """Whether the case is known to compute in FP8 or FP4."""
        return False

    @property
    def tree(self) -> str:
        """The folder or the commit of another project than TE whose code the case runs, if any."""
        return ""

    @property
    def processes(self) -> int:
        """How many processes train at once, as far as the axes tell."""
        return 1

    @property
    def cost(self) -> int:
        """A rough measure of the case's running time, in passes of one layer."""
        return 1

    @property
    def elements_per_step(self) -> int:
        """Roughly how many tensor elements one step records, or 0 if that is unknown."""
        return 0


@dataclass(frozen=True, slots=True)
class Expectation:
    """A failure that the config expects. With `raises`, it is an error that holds that text."""

    reason: str
    raises: str = ""
    causes: tuple[str, ...] = ()
    """If any are given, the failure must have one of these causes."""
    capabilities: tuple[int, ...] = ()
    """If any are given, a GPU of another major compute capability is expected to pass."""


@dataclass(frozen=True, slots=True)
class Planned:
    """A case with its position in the run and its expected failure, if any."""

    case: Case
    position: int = 0
    expected: Expectation | None = None
    ignored: tuple[str, ...] = ()
    """The axes that were given a value for its grid, and have no effect on any case there."""


def flag_name(axis_name: str) -> str:
    """Return an axis's flag, such as `--reuse-buffers`."""
    return "--" + axis_name.replace("_", "-")
