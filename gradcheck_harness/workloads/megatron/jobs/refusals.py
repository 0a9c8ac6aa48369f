"""The flag combinations that Megatron refuses or cannot capture, so that a grid can skip them."""

from collections.abc import Iterator
from typing import NamedTuple

from .depth import chunks_of, ends_dense, has_dense_layers
from .graphs import has_fixed_capacity, impl_of, modules_of, recomputed, recomputes_fully
from .job import Flags
from .names import (
    CONTEXT,
    DROPOUTS,
    EXPERT,
    EXPERT_OVERLAP,
    EXPERTS,
    GRAD_OVERLAP,
    PIPELINE,
    PREDICTION_LAYERS,
    TENSOR,
)

RECOMPUTATION = (
    *("--recompute-granularity", "--recompute-activations", "--recompute-modules"),
    *("--recompute-method", "--recompute-num-layers", "--distribute-saved-activations"),
)


class Refusal(NamedTuple):
    """One reason why Megatron cannot run a job."""

    reason: str
    flags: tuple[str, ...] = ()
    """The flags to remove, if the job would run with them but for its graphs."""


def refusals(flags: Flags) -> Iterator[Refusal]:
    """Yield every reason why Megatron cannot run a job with these flags."""
    for rules in (_of_graphs, _of_experts, _of_the_rest):
        yield from (Refusal(reason, *more) for holds, reason, *more in rules(flags) if holds)


_Rules = list[tuple[object, str] | tuple[object, str, tuple[str, ...]]]
"""Each rule is a condition that is true if the job is refused, then the fields of the `Refusal`."""


def _is_fp32(flags: Flags) -> bool:
    return flags.keys().isdisjoint(("--bf16", "--fp16"))


def _of_graphs(flags: Flags) -> _Rules:
    by_layer, parts, recomputes = (
        impl_of(flags) != "full_iteration",
        modules_of(flags),
        recomputed(flags),
    )
    attention, hidden = map(flags.fraction, DROPOUTS)
    draws = {"core_attn": attention, "mlp": hidden, "moe": hidden}
    holders = {"core_attn": "attn", "mlp": "mlp", "moe": "moe"}
    redraws = any(
        draws[m] and (not parts or holders[m] in parts) for m in recomputes & draws.keys()
    )
    return [
        (
            by_layer and recomputes_fully(flags),
            "only a graph of the full iteration allows full recomputation",
            RECOMPUTATION,
        ),
        (redraws, "a graph cannot recompute a module that has dropout", RECOMPUTATION),
        (
            by_layer and flags.number("--cpu-offloading-num-layers"),
            "only a graph of the full iteration allows offloading to the CPU",
            ("--cpu-offloading-num-layers",),
        ),
        (parts and not by_layer, "a graph of the full iteration takes no modules"),
    ]


def _of_experts(flags: Flags) -> _Rules:
    parts, recomputes = modules_of(flags), recomputed(flags)
    if flags.number(EXPERTS) < 2:
        wanted = (
            any(name.startswith("moe") for name in parts | recomputes) or flags.number(EXPERT) > 1
        )
        return [(wanted or EXPERT_OVERLAP in flags, f"these flags need {EXPERTS}")]
    overlaps, tensor = EXPERT_OVERLAP in flags, flags.number(TENSOR) > 1
    return [
        ("mlp" in parts and not has_dense_layers(flags), "there is no dense layer to graph"),
        (
            (not parts or "moe" in parts) and not has_fixed_capacity(flags),
            "a graph holds the experts only if their input is padded to a fixed capacity",
        ),
        (
            "moe_router" in parts and "moe" in recomputes,
            "a recomputed MoE layer has no router graph",
        ),
        (
            tensor and "--sequence-parallel" not in flags,
            "experts with tensor parallelism need sequence parallelism",
        ),
        (
            tensor and "--disable-bias-linear" not in flags,
            "experts with tensor parallelism take no bias",
        ),
        (
            overlaps and flags.number(EXPERT) < 2,
            "overlapped expert communication needs expert parallelism",
        ),
        (
            overlaps and flags.number(PIPELINE) > 1 == chunks_of(flags),
            "overlapped expert communication needs virtual stages in a pipeline",
        ),
        (
            overlaps
            and ({"moe", "mlp"} & parts or "moe" in recomputes or "--recompute-method" in flags),
            "overlapped expert communication allows neither graphing nor recomputing the MLP",
        ),
        (
            overlaps and _is_fp32(flags),
            "overlapped expert communication needs bf16 or fp16",
        ),
        (
            overlaps and flags.number(PREDICTION_LAYERS) and ends_dense(flags),
            "overlapped expert communication allows multi-token prediction only after an MoE layer",
        ),
        (
            {"--delay-wgrad-compute", GRAD_OVERLAP} <= flags.keys()
            and "attn" in parts
            and "--disable-bias-linear" not in flags,
            "graphed attention with delayed weight gradients takes no bias",
        ),
    ]


def _of_the_rest(flags: Flags) -> _Rules:
    delayed = "--fp8-format" in flags and flags.text("--fp8-recipe") == "delayed"
    is_quantized = flags.keys() & {"--fp8-format", "--fp4-format"}
    return [
        (
            ("--fp8-param-gather" in flags and "--fp8-format" not in flags)
            or ("--first-last-layers-bf16" in flags and not is_quantized),
            "these flags need an FP8 recipe",
        ),
        (
            "--fp32-residual-connection" in flags and _is_fp32(flags),
            "a residual in fp32 needs bf16 or fp16",
        ),
        (
            flags.number(CONTEXT) > 1 and _is_fp32(flags),
            "TE has no attention for context parallelism in fp32",
        ),
        (
            chunks_of(flags) > 1 == flags.number(PIPELINE),
            "Megatron has virtual stages only in a pipeline",
        ),
        (
            flags.number(PREDICTION_LAYERS)
            and flags.text("--position-embedding-type") not in ("rope", "none"),
            "multi-token prediction needs RoPE or no position embedding",
        ),
        (
            delayed
            and (
                "--first-last-layers-bf16" in flags or {"layernorm", "moe_act"} & recomputed(flags)
            ),
            "delayed scaling allows neither bf16 layers nor recomputing a norm or an activation",
        ),
    ]
