"""The defects of docs/megatron-defects.md."""

from collections.abc import Callable
from functools import partial

from ...core.case import Case
from ...core.failure import Failure
from ...core.known_defect import Finding
from .jobs.graphs import impl_of, modules_of, recomputed
from .jobs.job import Flags
from .jobs.names import EXPERT_OVERLAP, EXPERTS, PIPELINE
from .of_case import job_of, recipe_of
from .simpler import with_flags, with_impl, without
from .wording import TRACKER

_TE, _BF16_ENDS, _MTP = "transformer_engine", "--first-last-layers-bf16", "--mtp-num-layers"
_RESIDUAL, _POSITIONS = "--fp32-residual-connection", "--position-embedding-type"
_USE_TE = f"--cuda-graph-impl {_TE}"
_WITH_TE = partial(with_impl, impl=_TE)
_NO_DROPOUT = partial(with_flags, text="--hidden-dropout 0 --attention-dropout 0")


def _under(
    impl: str, kinds: str, holds: Callable[[Flags], object], text: str = ""
) -> Callable[[Case, Failure], object]:
    def could_be(case: Case, failure: Failure) -> object:
        flags, said = job_of(case).flags, f"{failure.exception} {failure.text}"
        fits = impl_of(flags) == impl and failure.kind in kinds.split(", ") and text in said
        return fits and failure.subject != TRACKER and holds(flags)

    return could_be


OF_JOBS = (
    Finding(
        "tracker-redraws-dropout",
        "no dropout in what is recomputed",
        lambda _, failure: failure.subject == TRACKER,
        [_NO_DROPOUT],
    ),
    Finding(
        "input-always-bf16",
        "`local` or `full_iteration` graphs",
        _under(_TE, "wrong numbers", lambda flags: _RESIDUAL in flags),
        [partial(without, parts={_RESIDUAL})],
    ),
    Finding(
        "input-always-bf16",
        "`local` or `full_iteration` graphs",
        _under(_TE, "wrong numbers", lambda flags: "--bf16" not in flags),
        [partial(with_flags, text="--bf16")],
    ),
    Finding(
        "yarn-table-ignored",
        "`local` or `full_iteration` graphs",
        _under(_TE, "wrong numbers", lambda flags: flags.text(_POSITIONS) == "yarn"),
        [partial(with_flags, text=f"{_POSITIONS} rope")],
    ),
    Finding(
        "partial-graph-skips-weight-cache",
        "graph `attn` too",
        _under(
            _TE,
            "wrong numbers",
            lambda f: recipe_of(f) == "delayed" and modules_of(f) and "attn" not in modules_of(f),
        ),
        [partial(with_flags, text="--fp8-recipe tensorwise")],
    ),
    Finding(
        "local-frees-stage-output",
        _USE_TE,
        _under("local", "wrong numbers, time-out", lambda flags: flags.number(PIPELINE) > 1),
        [_WITH_TE],
    ),
    Finding(
        "local-evaluates-as-in-training",
        _USE_TE,
        _under("local", "wrong numbers", lambda flags: flags.number("--eval-iters")),
        [partial(with_flags, text="--eval-iters 0")],
    ),
    Finding(
        "local-drops-alike-on-all-ranks",
        _USE_TE,
        _under("local", "wrong numbers", lambda flags: "--sequence-parallel" in flags),
        [_NO_DROPOUT, _WITH_TE],
    ),
    Finding(
        "local-runs-mtp-in-bf16",
        _USE_TE,
        _under("local", "wrong numbers", lambda flags: _BF16_ENDS in flags and _MTP in flags),
        [partial(without, parts={_BF16_ENDS}), partial(without, parts={_MTP})],
    ),
    Finding(
        "local-shares-rotary-table",
        _USE_TE,
        _under("local", "raised", lambda flags: flags.number(PIPELINE) > 1, "fwd_buffer_reuse"),
        [_WITH_TE],
    ),
    Finding(
        "local-refuses-te-checkpoint",
        "do not recompute the MLP",
        _under("local", "raised", lambda flags: "mlp" in recomputed(flags), "is not compatible"),
        [partial(without, parts={"--recompute-granularity", "--recompute-modules"})],
    ),
    Finding(
        "local-bf16-layer-raises",
        _USE_TE,
        _under("local", "raised", lambda flags: _BF16_ENDS in flags, "Saved FP8 metadata"),
        [partial(without, parts={_BF16_ENDS})],
    ),
    Finding(
        "local-skips-overlapped-layers",
        _USE_TE,
        _under("local", "no replay", lambda flags: EXPERT_OVERLAP in flags),
        [_WITH_TE],
    ),
    Finding(
        "local-ignores-moe-modules",
        _USE_TE,
        _under(
            "local",
            "raised, no replay",
            lambda flags: (
                flags.number(EXPERTS) and modules_of(flags) and EXPERT_OVERLAP not in flags
            ),
        ),
        [_WITH_TE],
    ),
)
