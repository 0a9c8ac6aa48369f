"""How to recognise each defect that docs/megatron-defects.md describes."""

from collections.abc import Callable
from functools import partial

from ...core.case import Change
from ...core.failure import Exceptional, Failure, HostRead, NoReplay, TimeOut, WrongNumbers
from ...core.workload import KnownDefect
from .case import MegatronCase, recipe_of
from .jobs.depth import ends_dense
from .jobs.graphs import modules_of, recomputed
from .jobs.job import Flags
from .jobs.names import EXPERT_OVERLAP, EXPERTS, OPTIMIZER_GRAPH, PIPELINE, PREDICTION_LAYERS
from .simpler import with_flags, with_impl, without

_TE, _BF16_ENDS = "transformer_engine", "--first-last-layers-bf16"
_RESIDUAL, _POSITIONS = "--fp32-residual-connection", "--position-embedding-type"
_COUNT_ZEROS = "--log-num-zeros-in-grad"
_USE_TE = f"--cuda-graph-impl {_TE}"
_WITH_TE = partial(with_impl, impl=_TE)
_NO_DROPOUT = partial(with_flags, text="--hidden-dropout 0 --attention-dropout 0")
_input_always_bf16 = partial(
    KnownDefect,
    "input-always-bf16",
    "TE's graphs round each layer's input to bf16",
    "`local` or `full_iteration` graphs",
    WrongNumbers,
)


def _under(
    impl: str, holds: Callable[[Flags], object], text: str = ""
) -> Callable[[MegatronCase, Failure], object]:
    """Return a test for a job that uses `impl` graphs and whose flags satisfy `holds`.

    The failure's message must contain `text`. A failure that comes from the RNG tracker, or that
    needs no graph, never matches.
    """

    def could_be(case: MegatronCase, failure: Failure) -> object:
        fits = case.impl == impl and not failure.setting and text in getattr(failure, "message", "")
        return fits and not getattr(failure, "other_tracker", False) and holds(case.job.flags)

    return could_be


def _with_constant_settings(case: MegatronCase) -> Change:
    """Return the change that keeps the learning rate and the weight decay constant."""
    ramp = {"--weight-decay-incr-style", "--start-weight-decay", "--end-weight-decay"}
    steady = case.changed(without(case, ramp)) or case
    return with_flags(steady, "--lr-decay-style constant --lr-warmup-iters 0")


KNOWN_DEFECTS = (
    KnownDefect(
        "tracker-redraws-dropout",
        "recomputation draws other dropout masks than the forward",
        "no dropout in what is recomputed",
        WrongNumbers,
        lambda _, failure: failure.other_tracker,
        [_NO_DROPOUT],
    ),
    _input_always_bf16(
        _under(_TE, lambda flags: _RESIDUAL in flags),
        [partial(without, parts={_RESIDUAL})],
    ),
    _input_always_bf16(
        _under(_TE, lambda flags: "--bf16" not in flags),
        [partial(with_flags, text="--bf16")],
    ),
    KnownDefect(
        "yarn-table-ignored",
        "TE's graphs are captured without the rotary table",
        "`local` or `full_iteration` graphs",
        WrongNumbers,
        _under(_TE, lambda flags: flags.text(_POSITIONS) == "yarn"),
        [partial(with_flags, text=f"{_POSITIONS} rope")],
    ),
    KnownDefect(
        "partial-graph-skips-weight-cache",
        "a graph of part of a layer quantizes its weights for each microbatch",
        "graph `attn` too",
        WrongNumbers,
        _under(
            _TE,
            lambda f: recipe_of(f) == "delayed" and modules_of(f) and "attn" not in modules_of(f),
        ),
        [partial(with_flags, text="--fp8-recipe tensorwise")],
    ),
    KnownDefect(
        "local-frees-stage-output",
        "from its second replay on, a stage sends one number in place of its output",
        _USE_TE,
        (WrongNumbers, TimeOut),
        _under("local", lambda flags: flags.number(PIPELINE) > 1),
        [_WITH_TE],
    ),
    KnownDefect(
        "local-evaluates-as-in-training",
        "an evaluation replays the graphs that were captured in training mode",
        _USE_TE,
        WrongNumbers,
        _under("local", lambda flags: flags.number("--eval-iters")),
        [partial(with_flags, text="--eval-iters 0")],
    ),
    KnownDefect(
        "local-drops-alike-on-all-ranks",
        "the graphs draw the same dropout masks on all tensor-parallel ranks",
        _USE_TE,
        WrongNumbers,
        _under("local", lambda flags: "--sequence-parallel" in flags),
        [_NO_DROPOUT, _WITH_TE],
    ),
    KnownDefect(
        "local-runs-mtp-in-bf16",
        "the graphs run the multi-token prediction layer in bf16 instead of FP8",
        _USE_TE,
        WrongNumbers,
        _under("local", lambda flags: _BF16_ENDS in flags and PREDICTION_LAYERS in flags),
        [partial(without, parts={_BF16_ENDS}), partial(without, parts={PREDICTION_LAYERS})],
    ),
    KnownDefect(
        "local-shares-rotary-table",
        "the capture raises because all microbatches share the rotary table",
        _USE_TE,
        Exceptional,
        _under("local", lambda flags: flags.number(PIPELINE) > 1, "fwd_buffer_reuse"),
        [_WITH_TE],
    ),
    KnownDefect(
        "local-refuses-te-checkpoint",
        "the capture's warm-up raises inside TE's checkpoint",
        "do not recompute the MLP",
        Exceptional,
        _under("local", lambda flags: "mlp" in recomputed(flags), "is not compatible"),
        [partial(without, parts={"--recompute-granularity", "--recompute-modules"})],
    ),
    KnownDefect(
        "local-bf16-layer-raises",
        "the capture of a bf16 layer in an FP8 model raises",
        _USE_TE,
        Exceptional,
        _under("local", lambda flags: _BF16_ENDS in flags, "Saved FP8 metadata"),
        [partial(without, parts={_BF16_ENDS})],
    ),
    KnownDefect(
        "local-skips-overlapped-layers",
        "no graph is captured if the experts' communication is overlapped",
        _USE_TE,
        NoReplay,
        _under("local", lambda flags: EXPERT_OVERLAP in flags),
        [_WITH_TE],
    ),
    KnownDefect(
        "optimizer-graph-freezes-settings",
        "the optimizer's graph keeps the weight decay, and SGD's learning rate, of its capture",
        f"no {OPTIMIZER_GRAPH}",
        WrongNumbers,
        lambda case, failure: OPTIMIZER_GRAPH in case.job.flags and failure.tensor_kind == "weight",
        [_with_constant_settings],
    ),
    KnownDefect(
        "graph-reads-freed-loss-scale",
        "the graph still reads the first loss scale's memory after the scale has changed",
        "a fixed --loss-scale, or bf16",
        WrongNumbers,
        _under("full_iteration", lambda flags: "--fp16" in flags and "--loss-scale" not in flags),
        [partial(with_flags, text="--loss-scale 1024")],
    ),
    KnownDefect(
        "optimizer-graph-counts-zeros",
        "the capture of the optimizer raises because the count of zeros is read back",
        f"no {_COUNT_ZEROS}",
        HostRead,
        lambda case, _: {OPTIMIZER_GRAPH, _COUNT_ZEROS} <= case.job.flags.keys(),
        [partial(without, parts={_COUNT_ZEROS})],
    ),
    KnownDefect(
        "te-graphs-refuse-fsdp-hooks",
        "TE refuses to capture layers that have the hooks of Megatron-FSDP",
        "`full_iteration` graphs",
        Exceptional,
        _under(_TE, lambda flags: "--use-megatron-fsdp" in flags, "must not have hooks"),
        [partial(with_impl, impl="full_iteration")],
    ),
    KnownDefect(
        "overlap-skips-final-norm",
        "with overlapped expert communication, a model whose last layer is dense has no final norm",
        "make the last layer an MoE layer",
        WrongNumbers,
        lambda case, failure: failure.setting == EXPERT_OVERLAP and ends_dense(case.job.flags),
        [partial(with_flags, text="--moe-layer-freq 1")],
    ),
    KnownDefect(
        "local-ignores-moe-modules",
        "a part of an MoE layer cannot be selected for graphing",
        _USE_TE,
        (Exceptional, NoReplay),
        _under(
            "local",
            lambda flags: (
                flags.number(EXPERTS) and modules_of(flags) and EXPERT_OVERLAP not in flags
            ),
        ),
        [_WITH_TE],
    ),
)
