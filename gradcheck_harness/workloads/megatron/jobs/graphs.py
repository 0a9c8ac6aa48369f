"""Reads and changes the flags that turn CUDA graphs on, in their current and older spellings."""

from ....core.limits import MAX_STEPS
from .depth import has_dense_layers
from .hybrid import layer_kinds
from .job import Flags
from .names import (
    DROPOUTS,
    EXPERT_OVERLAP,
    EXPERTS,
    IMPL,
    MODULES,
    NO_NAN_CHECK,
    OPTIMIZER_GRAPH,
    WARM_UP,
)
from .options import options

IMPLS = ("transformer_engine", "local", "full_iteration")
_OLD_SWITCHES = {"--enable-cuda-graph": "local", "--external-cuda-graph": "transformer_engine"}
_OLD_MODULES = "--cuda-graph-scope"
_SOURCES_OF_DRAWS = (*DROPOUTS, "--moe-input-jitter-eps")
SWITCHES = (IMPL, *_OLD_SWITCHES)


def impl_of(flags: Flags) -> str:
    """Return the graph implementation that the job asks for: one of `IMPLS`, or `none`."""
    impl = next((_OLD_SWITCHES[flag] for flag in _OLD_SWITCHES if flag in flags), flags.text(IMPL))
    return "full_iteration" if impl == "local" and "full_iteration" in _listed(flags) else impl


def modules_of(flags: Flags) -> set[str]:
    """Return the parts of a layer that are graphed. An empty set means the whole layer."""
    return _listed(flags) - {"full", "full_iteration"}


def _listed(flags: Flags) -> set[str]:
    return {*flags.get(MODULES, ()), *flags.get(_OLD_MODULES, ())}


def recomputed(flags: Flags) -> set[str]:
    """Return the modules that selective recomputation runs again in the backward pass."""
    selective = flags.text("--recompute-granularity") == "selective"
    if not selective and "--recompute-activations" not in flags:
        return {"moe"} if "--moe-layer-recompute" in flags else set()
    return set(flags.get("--recompute-modules", ["core_attn"]))


def recomputes_fully(flags: Flags) -> bool:
    """Return whether the backward pass runs whole layers again."""
    return flags.text("--recompute-granularity") == "full"


def has_fixed_capacity(flags: Flags) -> bool:
    """Return whether each expert's input is padded to a fixed size, which a graph requires."""
    return {"--moe-expert-capacity-factor", "--moe-pad-expert-input-to-capacity"} <= flags.keys()


def holds_experts(flags: Flags) -> bool:
    """Return whether the graphs that the job asks for include its experts."""
    modules = modules_of(flags)
    return impl_of(flags) in IMPLS and (not modules or "moe" in modules)


def with_impl(flags: Flags, impl: str) -> Flags:
    """Return the flags with the graph implementation `impl`.

    If an MoE job names no modules to graph, it gets those outside the experts that can be graphed.
    """
    graphed = Flags({flag: words for flag, words in flags.items() if flag not in SWITCHES})
    graphed.put(IMPL, impl)
    if impl == "full_iteration" or not modules_of(flags):
        graphed.remove(MODULES, _OLD_MODULES)
    if impl == "full_iteration":
        graphed.put(NO_NAN_CHECK)  # Older releases cannot capture the check.
    if impl != "full_iteration" and flags.number(EXPERTS) > 1 and not modules_of(flags):
        routes = "moe" not in recomputed(flags)
        drops = "--moe-expert-capacity-factor" in flags and not has_fixed_capacity(flags)
        # In older releases, only the fused permutation of tokens can be captured.
        permutes = MODULES in options() or "--moe-permute-fusion" in flags
        parts = {
            "attn": True,
            "mamba": "M" in layer_kinds(flags),
            "mlp": has_dense_layers(flags) and EXPERT_OVERLAP not in flags,
            "moe_router": routes,
            "moe_preprocess": routes
            and permutes
            and not drops
            and "--moe-router-padding-for-fp8" not in flags,
        }
        option = options().get(MODULES) or options().get(_OLD_MODULES)
        offered = (option and option.choices) or parts
        graphed.put(MODULES, *(part for part, can in parts.items() if can and part in offered))
    return graphed


def respelled(flags: Flags) -> Flags:
    """Return the flags with those for graphs spelled as the loaded table's Megatron spells them."""
    own, known = Flags(flags), options()
    if MODULES not in known and _OLD_MODULES in known:
        own = Flags({_OLD_MODULES if flag == MODULES else flag: v for flag, v in flags.items()})
        if own.text(IMPL) == "full_iteration":
            own.put(IMPL, "local")
            own.put(_OLD_MODULES, "full_iteration")
    return own


def without_expert_modules(flags: Flags) -> Flags:
    """Return the flags with the MoE parts removed from the list of graphed modules."""
    dense = Flags(
        {flag: words for flag, words in flags.items() if flag not in (MODULES, _OLD_MODULES)}
    )
    if parts := [part for part in sorted(_listed(flags)) if not part.startswith("moe")]:
        dense.put(MODULES, *parts)
    return dense


def without_graphs(flags: Flags) -> Flags:
    """Return the flags of the eager run that the graphed run is compared with."""
    eager = Flags({flag: words for flag, words in flags.items() if "cuda-graph" not in flag})
    if OPTIMIZER_GRAPH in flags:
        # This flag also selects Adam's kernels, so it stays. An endless warm-up prevents capture.
        eager.put(OPTIMIZER_GRAPH)
        eager.put(WARM_UP, MAX_STEPS + 1)
    if _recomputes_a_draw(flags):
        # This tracker makes recomputation draw new masks, so both runs would be equally wrong.
        eager.remove("--te-rng-tracker")
    return eager


def _recomputes_a_draw(flags: Flags) -> bool:
    """Return whether the job recomputes an operation that draws random numbers."""
    attention, hidden, jitter = map(flags.fraction, _SOURCES_OF_DRAWS)
    if recomputes_fully(flags):
        return bool(attention or hidden or jitter)
    return any({"core_attn": attention, "moe": jitter}.get(part) for part in recomputed(flags))


def shifts_within_steps(flags: Flags, compares_graphs: bool) -> bool:
    """Return whether a job's runs must be reseeded at each microbatch to draw the same numbers.

    A `full_iteration` graph holds all microbatches, and a capture forbids reseeding.
    """
    is_one_graph = compares_graphs and impl_of(flags) == "full_iteration"
    return _recomputes_attention(flags) and not is_one_graph


def shifts_within_a_graph(flags: Flags) -> bool:
    """Return whether recomputation changes the random numbers that one graph goes on to draw."""
    draws = any(map(flags.fraction, _SOURCES_OF_DRAWS))
    return draws and _recomputes_attention(flags) and impl_of(flags) == "full_iteration"


def _recomputes_attention(flags: Flags) -> bool:
    """Return whether the job recomputes attention, which shifts the random stream.

    TE's attention advances the random stream even without dropout, and so does recomputing the
    attention. A layer's graph and the plain job recompute nothing, so their next microbatch draws
    different numbers.
    """
    return "core_attn" in recomputed(flags) or recomputes_fully(flags)
