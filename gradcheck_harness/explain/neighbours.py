"""The cases one step from a case: simpler ones for shrinking, and others for workarounds."""

from collections.abc import Iterator
from typing import Any

from ..cases import schedules
from ..cases.case import AXES, Case, flag_name
from ..cases.rules import changed

Change = dict[str, Any]
Setting = tuple[str, Any]

_MODELS_SIMPLEST_FIRST = ("linear", "mlp", "grouped", "ops", "transformer")
_SMALL_SIZES = {"hidden_size": (32, 128), "seq_len": (8, 32), "batch_size": (1, 2), "heads": (2,)}


def simplest(name: str) -> Any:
    return {"model": "linear", "bias": False}.get(name, AXES[name].default)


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
            yield change | {"model": simplest("model")}
        yield change


def reductions(case: Case) -> Iterator[Change]:
    """Yield changes that each make the case simpler, so that repeating them must end."""
    for name in ("chunks", "microbatches", "steps"):
        yield from ({name: count} for count in _fewer(getattr(case, name)))
    yield from ({"layers": (count,)} for count in _fewer(max(case.layers)))
    if len(case.layers) > 1:
        yield {"layers": (max(case.layers),)}
        for index, count in enumerate(case.layers):
            if count > 1:
                yield {"layers": (*case.layers[:index], count - 1, *case.layers[index + 1 :])}
    if case.schedule != "interleaved":
        yield {"schedule": "interleaved"}
    if case.schedule == "random":
        yield {"schedule": "literal"}  # which keeps its shape as the counts shrink
    for name, sizes in _SMALL_SIZES.items():
        yield from ({name: size} for size in sizes if size < getattr(case, name))
    if not case.own_model:
        simpler = _MODELS_SIMPLEST_FIRST[: _MODELS_SIMPLEST_FIRST.index(case.model)]
        yield from ({"model": model} for model in simpler)
    # Straight to the simplest value: one in between could slip into another defect.
    options = [name for name, axis in AXES.items() if axis.role in ("feature", "graphing")]
    for name in ("pp_rank", "pp_size", "group_size", "seed", *options):
        if name not in ("model", "graph_source"):
            yield {name: simplest(name)}


def alternatives(case: Case) -> Iterator[Setting]:
    """Yield the single settings that a user could change. Fewer steps only hide a defect."""
    yield from (("chunks", 1), ("microbatches", 1), ("layers", (1,)))
    yield from ((name, AXES[name].default) for name in ("graph_source", "warmups", "dropout"))
    for name, axis in AXES.items():
        if name not in ("model", "dtype"):
            yield from ((name, v) for v in axis.kind.choices if v not in ("literal", "random"))


def as_flag(setting: Setting) -> str:
    name, value = setting
    return f"{flag_name(name)} {AXES[name].kind.write(value)}"


def _fewer(count: int) -> list[int]:
    return sorted({n for n in (1, 2, count // 2, count - 1) if 0 < n < count})
