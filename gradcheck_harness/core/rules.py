"""Which values make a case, and which combinations Transformer Engine does not offer."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..workloads.megatron.of_case import why_refused
from ..workloads.stack import schedules
from .case import AXES, Case, axis_in
from .errors import UsageError
from .estimates import elements_per_step
from .limits import MAX_GRAPHS, MAX_LISTED_STEPS, MAX_RECORDED_ELEMENTS
from .values import LAYERS

_CONFLICTS = [rule for axis in AXES.values() for rule in axis.refuses.items()]
_IMPLYING = ("order", "schedule", "delay_wgrad")
_WORKLOAD_DEFAULTS = {n: a.workload_defaults for n, a in AXES.items() if a.workload_defaults}


class Misfit(UsageError):
    """Two values that do not pair, such as rank 3 and a pipeline of 2."""


def make_case(values: Mapping[str, Any]) -> Case:
    """Return the canonical case for parsed values. Axes left out follow from the rest."""
    given = _with_parts_joined(values)
    if given.get("command"):
        given.setdefault("workload", "script")
    if given.get("megatron_job") or given.get("megatron_flags") or given.get("entry"):
        given.setdefault("workload", "megatron")
    if (given.get("workload") == "script") != bool(given.get("command")):
        raise Misfit("the script workload needs a `command`, and no other takes one.")
    for name, defaults in _WORKLOAD_DEFAULTS.items():
        if given.get("workload") in defaults:
            given.setdefault(name, defaults[given["workload"]])
    if given.get("workload") == "megatron":  # so that they imply nothing below
        given = {name: value for name, value in given.items() if name not in _IMPLYING}
    if given.get("order"):
        _follow_order(given)
    elif "literal" in (given.get("schedule"), given.get("delay_wgrad")):
        raise Misfit("the value 'literal' needs an `order`, such as 1,2,-2,-1.")
    if given.get("graph_source") == "torch" and given.get("workload") != "megatron":
        given.setdefault("schedule", "shared")
    if given.get("delay_wgrad", "none") != "none":
        given.setdefault("layers", (1,))
    layers = given.get("layers", ())
    if layers and not any(layers):
        raise Misfit("a stack needs a layer.")
    if len(layers) > 1:
        if given.setdefault("chunks", len(layers)) != len(layers):
            raise Misfit(
                f"layers {LAYERS.write(layers)} describes {len(layers)} chunks, but chunks is "
                f"{given['chunks']}. Give one count per chunk."
            )
        given["layers"] = layers[:1] if len(set(layers)) == 1 else layers
    case = Case(**given)
    idle = {name: AXES[name].default for name in given if not AXES[name].has_effect(case)}
    if case.group_size == case.pp_size:
        idle["group_size"] = 0
    case = replace(case, **idle) if idle else case
    _check_fit(case)
    if case.has_counts:
        _check_size(case)
    return case


def _with_parts_joined(values: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in values.items() if "." not in name}
    for name in {axis_in(key) for key in values.keys() - given}:
        parts = (value for key, value in values.items() if axis_in(key) == name)
        given[name] = AXES[name].kind.read(" ".join(parts), Path())
    return given


def _follow_order(given: dict[str, Any]) -> None:
    order = given["order"]
    chunks, microbatches = schedules.counts(order)
    implied = {"chunks": chunks, "microbatches": microbatches, "schedule": "literal"}
    if order != schedules.without_weight_gradients(order):
        implied["delay_wgrad"] = "literal"
    elif given.get("delay_wgrad") == "literal":
        raise Misfit("delay_wgrad 'literal' needs half entries, such as -1.5, in the order.")
    for name, value in implied.items():
        if given.setdefault(name, value) != value:
            raise Misfit(
                f"the order implies {name} = {value}, but {name} is {given[name]}. "
                f"Leave {name} out."
            )


def _check_fit(case: Case) -> None:
    if case.pp_rank >= case.pp_size:
        raise Misfit(
            f"impossible schedule: pp_rank {case.pp_rank} is not in a pipeline of pp_size "
            f"{case.pp_size}. Ranks count from 0."
        )
    if case.model == "transformer" and case.hidden_size % case.heads:
        raise Misfit(
            f"hidden_size {case.hidden_size} does not divide into {case.heads} heads. "
            "Change one of them."
        )


def _check_size(case: Case) -> None:
    graphs = case.total_layers * case.microbatches
    if graphs > MAX_GRAPHS:
        raise UsageError(
            f"a case of {graphs:,} graphs (chunks × layers × microbatches) is over the limit of "
            f"{MAX_GRAPHS:,}. Lower one of them."
        )
    kept_steps = case.steps if case.tolerance else min(case.steps, MAX_LISTED_STEPS)
    if (elements := kept_steps * elements_per_step(case)) > MAX_RECORDED_ELEMENTS:
        raise UsageError(
            f"a case that keeps about {elements:,} numbers is over the limit of "
            f"{MAX_RECORDED_ELEMENTS:,}. Lower hidden_size, seq_len, batch_size or steps."
        )


def changed(case: Case, **changes: Any) -> Case | None:
    """Return the case with other values, or None if they do not make a case that can run."""
    values = {name: getattr(case, name) for name in AXES} | changes
    try:
        result = make_case(values)
    except UsageError:
        return None
    return None if conflict(result) else result


def conflict(case: Case) -> str | None:
    """Return why running the case would misuse TE or Megatron on any device, or None."""
    if case.is_job:
        return why_refused(case)
    return next((reason for reason, holds in _CONFLICTS if holds(case)), None)


def why_gpu(case: Case) -> str | None:
    """Return why the CPU engine cannot run the case, or None."""
    if case.is_job:
        return None if case.entry else "Megatron needs a GPU"
    reasons = (
        reason.format(value=getattr(case, name))
        for name, axis in AXES.items()
        for reason, holds in axis.needs_gpu.items()
        if holds(case)
    )
    return next(reasons, None)
