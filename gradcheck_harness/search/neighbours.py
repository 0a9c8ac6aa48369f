"""The cases one step from a case: simpler ones for shrinking, and others for workarounds."""

from collections.abc import Iterator
from typing import Any

from ..core.case import AXES, Case, flag_name
from ..core.rules import changed
from ..workloads.stack import schedules

Change = dict[str, Any]
Setting = tuple[str, Any]


def apply(case: Case, change: Change) -> Case | None:
    """Return the changed case, cutting a literal order or uneven layers to fit the new counts."""
    change = dict(change)
    chunks = change.get("chunks", case.chunks)
    if chunks < case.chunks and len(case.layers) > 1:
        change.setdefault("layers", case.layers[:chunks])
    if change.get("schedule") == "literal":
        change["order"] = schedules.without_weight_gradients(case.full_order())
    elif "schedule" in change:
        change["order"] = ()
        if case.delay_wgrad == "literal":
            change.setdefault("delay_wgrad", "late")
    order = change.get("order", case.order)
    if order and change.get("delay_wgrad", "literal") != "literal":
        order = schedules.without_weight_gradients(order)
    microbatches = change.get("microbatches", case.microbatches)
    change["order"] = tuple(
        entry
        for entry, step in zip(order, schedules.passes(order), strict=True)
        if step.chunk < chunks and step.microbatch < microbatches
    )
    result = changed(case, **change)
    return None if result == case else result


def leaps(case: Case, first_wrong_step: int) -> Iterator[Change]:
    """Yield bold changes, boldest first. Most failures survive one, and later trials get cheap."""
    for rows in ({"seq_len": 8, "batch_size": 1}, {"seq_len": 32, "batch_size": 1}):
        small = {"hidden_size": 32, "steps": first_wrong_step, **rows}
        change = {name: min(size, getattr(case, name)) for name, size in small.items()}
        if not case.own_model:
            yield change | {"model": AXES["model"].simplest}
        yield change


def reductions(case: Case) -> Iterator[Change]:
    """Yield changes that each make the case simpler, so that repeating them must end."""
    for name, axis in AXES.items():
        yield from ({name: value} for value in axis.simpler_values(case))


def alternatives() -> Iterator[Setting]:
    """Yield the single settings that a user could change. Fewer steps only hide a defect."""
    return ((name, value) for name, axis in AXES.items() for value in axis.workarounds())


def as_flag(setting: Setting) -> str:
    name, value = setting
    return f"{flag_name(name)} {AXES[name].kind.write(value)}"
