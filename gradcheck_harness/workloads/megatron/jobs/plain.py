"""The plain job: a job without graphs, and without the flags that promise equal numbers.

A flag is listed here only if it was measured to be bit-identical. docs/megatron.md has the method,
and the flags that round differently by design.
"""

from .graphs import recomputed, shifts_within_a_graph, without_graphs
from .job import Flags
from .names import BUCKET_SIZE, EXPERT, EXPERT_OVERLAP, FSDP, GRAD_OVERLAP, PARAM_OVERLAP
from .refusals import RECOMPUTATION
from .sizes import NEEDED_BY

_DEFAULT_BUCKET = 40_000_000
_EXACT_MODULES = {
    "core_attn",
    "layernorm",
    "mlp",
    "moe",
    "moe_act",
    "mla_up_proj",
    "shared_experts",
}
_CHANGE_THE_SHARDS = (*FSDP, "--ddp-num-buckets", "--overlap-param-gather-with-optimizer-step")
"""With these flags, overlap also decides how the optimizer splits its sums between the ranks."""
_OF_OFFLOADING = (
    *("--offload-modules", "--min-offloaded-tensor-size", "--activation-offload-fraction"),
    *("--delta-offload-bytes-across-pp-ranks", "--delay-offload-until-cuda-graph"),
    *(
        "--fine-grained-offloading-max-inflight-offloads",
        "--fine-grained-offloading-buffer-size-gib",
    ),
)
_NEUTRAL: dict[str, tuple[str, ...]] = {
    "--delay-wgrad-compute": (),
    EXPERT_OVERLAP: NEEDED_BY[EXPERT],
    PARAM_OVERLAP: (),
    GRAD_OVERLAP: (PARAM_OVERLAP,),
    "--overlap-p2p-communication-warmup-flush": (),
    "--recompute-granularity": RECOMPUTATION,
    "--recompute-activations": RECOMPUTATION,
    "--cpu-offloading-num-layers": ("--cpu-offloading-retain-pinned-cpu-buffers",),
    "--fine-grained-activation-offloading": _OF_OFFLOADING,
}
"""Each flag, with those that need it. A flag that needs another one comes before that one."""


def neutral_flags(flags: Flags) -> list[str]:
    """Return the job's flags that must not change its numbers, and that the plain job lacks."""
    staying: set[str] = set()
    if flags.keys() & _CHANGE_THE_SHARDS or flags.text("--optimizer") not in ("adam", "sgd", ""):
        staying |= {GRAD_OVERLAP, PARAM_OVERLAP}
    if not recomputed(flags) <= _EXACT_MODULES:
        staying |= {*RECOMPUTATION}
    return [flag for flag in _NEUTRAL if flag in flags and flag not in staying]


def is_compared_in_two_stages(flags: Flags) -> bool:
    """Return whether the graphed job cannot draw the same random numbers as the plain job.

    Only reseeding at each microbatch makes up for the shift by recomputation, and a capture forbids
    that. So the job without graphs is compared with each of the two.
    """
    return shifts_within_a_graph(flags) and not set(RECOMPUTATION).isdisjoint(neutral_flags(flags))


def describe_reference(flags: Flags) -> str:
    """Return a text that names the neutral flags which are tested, or nothing if none are."""
    neutral = ", ".join(neutral_flags(flags))
    if is_compared_in_two_stages(flags):
        return (
            "The check has two comparisons. The graphed run must equal the job without graphs. "
            f"That job must equal the plain job, which also lacks {neutral}, if necessary after "
            "both are reseeded at each microbatch."
        )
    return f"The reference runs without graphs, and without {neutral}." if neutral else ""


def without_neutral(flags: Flags, *neutral: str) -> Flags:
    """Return the flags without these neutral ones, and without those that need them."""
    rest = Flags(flags)
    for flag in neutral:
        rest.remove(flag, *_NEUTRAL[flag])
    if GRAD_OVERLAP in neutral:  # The ranks keep these buckets, which fix the order of each sum.
        rest.put(BUCKET_SIZE, flags.number(BUCKET_SIZE, _DEFAULT_BUCKET))
    return rest


def plain_flags(flags: Flags) -> Flags:
    """Return the flags of the plain job."""
    return without_neutral(without_graphs(flags), *neutral_flags(flags))
