"""Deciding which of a hunt's failures show the same defect."""

from dataclasses import dataclass, field
from typing import Any

from ....core.case import Case
from ....core.results import CaseResult
from ..case import StackCase


def trigger(case: Case) -> dict[str, Any]:
    """Return the settings that a shrunk case needs in order to fail, other than counts and
    sizes."""
    settings = {
        name: getattr(case, name)
        for name, axis in StackCase.axes().items()
        if axis.role in ("feature", "graphing") and getattr(case, name) != axis.simplest
    }
    return settings | (
        {"schedule": case.value("schedule")} if case.value("schedule").startswith("shared") else {}
    )


def features(case: Case) -> set[str]:
    """Return the trigger's axes, except those like `model` that do not switch a feature on."""
    return set(trigger(case)) - {"workload", "graph_source", "model", "bias"}


@dataclass
class Group:
    """Failures that appear to have one cause, represented by one shrunk case and its result."""

    case: Case
    result: CaseResult
    escapes: list[tuple[str, Any]] = field(default_factory=list)
    """Each setting that alone makes the case pass."""
    members: list[CaseResult] = field(default_factory=list)
    shrunk: bool = True
    known: str = ""
    """The reasons of the known defects that it matches."""

    def suspects(self, case: Case) -> bool:
        """Return whether the case has this group's trigger and none of its workarounds."""
        spared = any(getattr(case, name) == value for name, value in self.escapes)
        return self._is_triggered_by(case) and not spared

    def is_like(self, case: Case, result: CaseResult) -> bool:
        """Return whether a failing case has this group's trigger and fails in a compatible way."""
        # One defect can show first in an output in one case, and in a gradient in another. So the
        # failures must be equal only if the trigger has no feature that tells defects apart.
        return self._is_triggered_by(case) and (
            result.failure == self.result.failure
            or (result.status == self.result.status == "fail" and bool(features(self.case)))
        )

    def explains(self, case: Case, result: CaseResult) -> bool:
        """Return whether a failure belongs to this group, so that it need not be shrunk."""
        return self.is_like(case, result) and self.suspects(case)

    def includes(self, other: "Group") -> bool:
        """Return whether `other` shows the same defect, perhaps in a pipeline of another shape."""
        options = [
            (name, value) for name, value in self.escapes if StackCase.axes()[name].role != "shape"
        ]
        spared = any(getattr(other.case, name) == value for name, value in options)
        reshaped = bool(features(self.case)) and self.is_like(other.case, other.result)
        return self.explains(other.case, other.result) or (reshaped and not spared)

    def _is_triggered_by(self, case: Case) -> bool:
        return self.shrunk and all(_has(case, *setting) for setting in trigger(self.case).items())


def _has(case: Case, name: str, needed: object) -> bool:
    value = getattr(case, name)
    if name in ("workload", "graph_source", "model", "dtype", "schedule", "warmups"):
        return bool(value == needed)
    # Any value that turns the feature on counts, such as any recipe. One that passes is an escape.
    return bool(value != StackCase.axes()[name].simplest)
