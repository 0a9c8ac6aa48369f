"""Which values make a case, and which combinations Transformer Engine does not offer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ..errors import UsageError
from . import schedules
from .case import AXES, Case
from .limits import MAX_GRAPHS, MAX_RECORDED_ELEMENTS
from .values import LAYERS


class Misfit(UsageError):
    """Two values that do not pair, such as rank 3 and a pipeline of 2."""


def make_case(values: Mapping[str, Any]) -> Case:
    """Return the canonical case for parsed values. Axes left out follow from the rest."""
    given = dict(values)
    if given.get("order"):
        _follow_order(given)
    elif "literal" in (given.get("schedule"), given.get("delay_wgrad")):
        raise Misfit("the value 'literal' needs an `order`, such as 1,2,-2,-1.")
    if given.get("graph_source") == "torch":
        given.setdefault("schedule", "shared")
    if given.get("delay_wgrad", "none") != "none":
        given.setdefault("layers", (1,))
    layers = given.get("layers", ())
    if len(layers) > 1:
        if given.setdefault("chunks", len(layers)) != len(layers):
            raise Misfit(
                f"layers {LAYERS.write(layers)} describes {len(layers)} chunks, but chunks is "
                f"{given['chunks']}. Give one count per chunk."
            )
        given["layers"] = layers[:1] if len(set(layers)) == 1 else layers
    case = Case(**given)
    idle = {
        name: AXES[name].default
        for name in given
        if (applies := AXES[name].applies) and not applies(case)
    }
    if case.group_size == case.pp_size:
        idle["group_size"] = 0
    case = replace(case, **idle) if idle else case
    _check_fit(case)
    _check_size(case)
    return case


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
    if (elements := recorded_elements(case)) > MAX_RECORDED_ELEMENTS:
        raise UsageError(
            f"a case that keeps about {elements:,} numbers is over the limit of "
            f"{MAX_RECORDED_ELEMENTS:,}. Lower hidden_size, seq_len, batch_size or steps."
        )


def recorded_elements(case: Case) -> int:
    """Estimate the numbers that a run keeps, as for a transformer."""
    activations = 4 * case.microbatches * case.seq_len * case.batch_size * case.hidden_size
    return case.steps * case.total_layers * (12 * case.hidden_size**2 + activations)


def changed(case: Case, **changes: Any) -> Case | None:
    """Return the case with other values, or None if they do not make a case that can run."""
    values = {name: getattr(case, name) for name in AXES} | changes
    try:
        result = make_case(values)
    except UsageError:
        return None
    return None if conflict(result) else result


def _delayed(case: Case) -> bool:
    return case.delay_wgrad != "none"


def _quantized(case: Case) -> bool:
    return case.recipe != "none"


def _cached(case: Case) -> bool:
    return case.weight_cache or case.earlier_capture == "weight_cache"


_CONFLICTS: dict[str, Callable[[Case], bool]] = {
    "buffer reuse needs an order, and the shared schedule passes none": lambda c: (
        c.reuse_buffers and c.schedule == "shared"
    ),
    "torch.cuda.make_graphed_callables takes only the shared schedule": lambda c: (
        c.graph_source == "torch" and c.schedule != "shared"
    ),
    "mask and rotary are arguments of the transformer model": lambda c: (
        c.model != "transformer" and (c.mask, c.rotary) != ("none", "none")
    ),
    "this model has no attention": lambda c: (
        c.attention != "auto" and c.model != "transformer" and not c.own_model
    ),
    "only unfused attention takes an arbitrary mask": lambda c: (
        c.mask != "none" and c.attention in ("fused", "flash")
    ),
    "fused and flash attention need bf16 or fp16": lambda c: (
        c.attention in ("fused", "flash") and c.dtype in ("fp32", "fp64")
    ),
    "rotary tables need an even head size": lambda c: (
        c.rotary != "none" and c.hidden_size // c.heads % 2 == 1
    ),
    "your own layer decides what it returns": lambda c: c.own_model and c.outputs != "single",
    "the grouped model needs a token for each of its two experts": lambda c: (
        c.model == "grouped" and c.seq_len * c.batch_size < 2
    ),
    "delayed weight gradients need one layer per chunk": lambda c: _delayed(c) and c.layers != (1,),
    "this model has no delayed weight gradients": lambda c: (
        _delayed(c) and c.model in ("transformer", "ops")
    ),
    "a frozen weight has no gradient to delay": lambda c: _delayed(c) and c.frozen,
    "the shared schedule captures a weight gradient right after its backward": lambda c: (
        c.delay_wgrad == "late" and c.schedule == "shared"
    ),
    "freezing the only weight leaves nothing to train": lambda c: (
        c.frozen and c.total_layers == 1 and c.model in ("linear", "grouped")
    ),
    "a reentrant checkpoint needs an input that requires a gradient": lambda c: (
        c.recompute and not c.input_grad
    ),
    "the ops model has no weight cache": lambda c: _cached(c) and c.model == "ops",
    "first_last_bf16 needs a recipe and three layers or more": lambda c: (
        c.first_last_bf16 and (not _quantized(c) or c.total_layers < 3)
    ),
    "delayed scaling shares one autocast per chunk, so it has no first_last_bf16": lambda c: (
        c.first_last_bf16 and c.recipe == "delayed"
    ),
    "quantized GEMMs need hidden_size and seq_len × batch_size in multiples of 32": lambda c: (
        _quantized(c) and bool(c.hidden_size % 32 or c.seq_len * c.batch_size % 32)
    ),
}


def conflict(case: Case) -> str | None:
    """Return why running the case would misuse TE on any device, or None."""
    return next((reason for reason, holds in _CONFLICTS.items() if holds(case)), None)
