"""Shrinks a user's job until it runs on one GPU, and keeps its structure."""

import re
from dataclasses import dataclass, replace
from typing import Any

from ....core.errors import UsageError, suggest
from ..trees import is_script
from . import dropped, graphs, hybrid, names
from .depth import fit_depth, fit_patterns, keep_last_layer, wants_middle_stage
from .job import Flags, Job
from .names import (
    CONTEXT,
    EXPERT_OVERLAP,
    GLOBAL_BATCH,
    LAYERS,
    LR_WARM_UP,
    MICRO_BATCH,
    SAVE_INTERVAL,
    TENSOR,
    WARM_UP,
)
from .options import is_users_table, options, release
from .refusals import refusals
from .schedules import fit_evaluation, shorten_schedules
from .sizes import (
    DATA,
    WARM_UP_STEPS,
    Sizes,
    fit_batch,
    fit_parallelism,
    fit_sizes,
    ranks_of,
    replicas_of,
    sizes_of,
)
from .unknown import as_written
from .values import advice_on_forks, require_choices, require_known

_GRAPHED_STEPS = 3  # A defective graph can still be right on its first replay.
USUAL_STEPS = WARM_UP_STEPS + _GRAPHED_STEPS
_SMALL_JOB = {
    LAYERS: 4,
    names.HIDDEN: 128,
    names.HEADS: 2,
    names.SEQUENCE: 32,
    MICRO_BATCH: 2,
}
_OTHER_MODELS = re.compile(r"--(hybrid-.*-ratio|(en|de)coder-num-layers)")
_DISPATCHER = "--moe-token-dispatcher-type"
_OF_FLEX = re.compile(
    r"--moe-(flex-.*|enable-deepep|deepep-.*|(.*-)?hybridep(-.*)?|ncclep-.*|paged-stash.*|"
    r"expert-rank-capacity-factor|(dispatch-fwd|combine-bwd)-dtype|virtual-expert-.*)"
)
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_MOST_CONNECTIONS = 8  # CUDA's default. With 32 per rank, an H100 cannot open 16 contexts.


@dataclass(frozen=True)
class Plan:
    """A fitted job, and how it differs from the job that the user gave."""

    job: Job
    """The job of the graphed run."""
    sizes: Sizes
    changed: dict[str, tuple[str | bool | None, str | bool | None]]
    """Each old and new value, by name. None means absent, and True means a switch that is on."""

    @property
    def ranks(self) -> int:
        """The number of processes that the fitted job runs."""
        return ranks_of(self.sizes)

    def axes(self) -> dict[str, Any]:
        """Return the axis values of the case that runs this job."""
        return {
            "megatron_job": str(Job(dropped.own_flags(self.job.flags), self.job.environment)),
            "dp_size": self.sizes[DATA],
        }

    def to_json(self) -> dict[str, Any]:
        """Return what `gradcheck megatron --plan --json` prints."""
        return {
            "ranks": self.ranks,
            "flags": self.job.flags.words(),
            "changed": self.changed,
            "unchecked": self.job.unchecked,
            "environment": self.job.environment,
            "remarks": self.job.remarks,
        }


def fit(given: Job, ranks: int | None = None, steps: int = USUAL_STEPS, entry: str = "") -> Plan:
    """Return the plan for checking a job with at most `ranks` processes for `steps` steps.

    `entry` is the user's own training script, checkout or commit, if any. If its parser could not
    be loaded, flags and values that the stored table lacks are kept, since it may define them.
    """
    job = replace(given, unchecked=dict(given.unchecked), remarks=list(given.remarks))
    is_table_complete = is_users_table() or not entry
    job.flags = graphs.respelled(given.flags)
    shorten_schedules(job)
    job.flags = _kept_flags(job, entry, is_table_complete)
    job.environment = {k: v for k, v in given.environment.items() if dropped.changes_behaviour(k)}
    require_known(job)
    if is_table_complete:
        require_choices(job.flags, entry)
    if job.unknown_ranks:  # It decides the data parallelism and the number of microbatches.
        raise UsageError(job.unknown_ranks)
    _complete(job, entry)
    flags, own = job.flags, Flags(job.flags)
    own_replicas = replicas_of(sizes_of(own), job.world_size or 0)

    sizes = fit_parallelism(job, ranks, wants_middle_stage(own))
    fit_depth(job, own)
    fit_patterns(flags, flags.number(LAYERS))
    keep_last_layer(flags, own)
    fit_sizes(flags, sizes)
    own_replicas = own_replicas if job.world_size else max(own_replicas, sizes[DATA])
    # Without a global batch size, Megatron runs one microbatch. A job that omits the microbatch
    # size too is only an outline of a real one, so it is given many microbatches.
    usual = 0 if MICRO_BATCH in given.flags else ranks_of(sizes) * 64
    fit_batch(
        flags, sizes, own.number(GLOBAL_BATCH, usual) // own.number(MICRO_BATCH) // own_replicas
    )
    fit_evaluation(flags, own)
    _fit_communication(job, sizes)
    _turn_graphs_on(job)
    job.flags = graphs.respelled(job.flags)
    prepare_to_run(job, steps)
    if steps <= job.flags.number(WARM_UP):
        raise UsageError(
            f"--steps {steps} ends within the {job.flags.number(WARM_UP)} warm-up steps. "
            f"Use {job.flags.number(WARM_UP) + _GRAPHED_STEPS} or more."
        )
    return Plan(job, sizes, _changes(given, job))


def prepare_to_run(job: Job, steps: int) -> None:
    """Add what every checked job needs: mock data, a number of steps, and deterministic kernels."""
    flags, environment = job.flags, job.environment
    if WARM_UP not in flags:
        flags.put(WARM_UP, WARM_UP_STEPS)
    # Evaluate once, with graphed steps before and after the evaluation.
    interval = min(flags.number("--eval-interval"), flags.number(WARM_UP) + 2)
    # Full-iteration graphs warm up again for evaluation, so they need more batches to replay.
    most = flags.number(WARM_UP) + 2 if graphs.impl_of(flags) == "full_iteration" else 1
    flags.put("--eval-iters", min(flags.number("--eval-iters"), most if interval else 0))
    flags.put("--eval-interval", interval if flags.number("--eval-iters") else steps)
    if SAVE_INTERVAL in flags:
        flags.put(
            SAVE_INTERVAL, min(flags.number(SAVE_INTERVAL) or steps, flags.number(WARM_UP) + 2)
        )
    if LR_WARM_UP in flags:  # The rate still rises after the capture, and then follows its decay.
        flags.put(LR_WARM_UP, min(flags.number(LR_WARM_UP), flags.number(WARM_UP) + 1, steps - 1))
    flags.setdefault(names.DECAY_STYLE, ("constant",))
    flags |= dropped.harness_flags(flags, steps)
    environment["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    if environment.get("CUBLAS_WORKSPACE_CONFIG") != ":16:8":
        environment["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    if hybrid.layer_kinds(flags):
        environment |= {"MAMBA_DETERMINISTIC": "1", "CAUSAL_CONV1D_DETERMINISTIC": "1"}
    has_own_rule = flags.keys() & {*names.FSDP, EXPERT_OVERLAP}
    if max(flags.number(TENSOR), flags.number(CONTEXT)) > 1 and not has_own_rule:
        environment[_CONNECTIONS] = "1"  # Megatron requires this on GPUs older than Blackwell.


def _kept_flags(job: Job, entry: str, is_table_complete: bool) -> Flags:
    """Return the flags that stay, and record in `job.unchecked` those that cannot be checked."""
    kept = Flags()
    for flag, words in job.flags.items():
        if (
            flag.endswith("-ratio")
            and _OTHER_MODELS.fullmatch(flag)
            and hybrid.pattern_of(job.flags)
        ):
            continue  # The pattern already says how many layers of each kind there are.
        if _OTHER_MODELS.fullmatch(flag) and words[:1] not in (("0",), ("0.0",)):
            raise UsageError(
                f"{flag} selects a model that cannot be fitted. Only GPT models, and hybrid ones "
                "with a pattern of layers, can. Shrink the job yourself, and check it with "
                "`gradcheck run`."
            )
        if why := dropped.why_unchecked(flag):
            job.unchecked[flag] = why
        elif dropped.is_dropped(flag):
            continue
        elif flag in options() or not is_table_complete:
            kept[flag] = words
        else:
            hint = suggest(flag, options())
            hint = f" {hint}" if hint.endswith("?") else ""
            job.unchecked[flag] = f"{release()} has no such flag.{hint}{advice_on_forks(entry)}"
    return kept


def _complete(job: Job, entry: str) -> None:
    """Fill in the model sizes that the job omits, and note a training script that is not run."""
    flags = job.flags
    pattern = hybrid.pattern_of(flags)
    usual = ("pretrain_hybrid.py", "pretrain_mamba.py") if pattern else ("pretrain_gpt.py",)
    if job.script.endswith(".py") and job.script not in usual and not is_script(entry):
        job.unchecked[job.script] = (
            "the job runs this script, but the check runs Megatron's own model; pass --entry"
        )
    if pattern:
        flags.put(LAYERS, hybrid.layer_count(flags))
    if LAYERS not in flags:
        if job.unchecked.keys() & {"--use-checkpoint-args", "--yaml-cfg"} or job.script:
            raise UsageError(
                f"the job has no {LAYERS}, so its model cannot be known. Give a run's log, or the "
                "model's flags after `--`."
            )
        job.remarks.append(f"The job has no {LAYERS}, so a small default model is used.")
        stage_count = max(1, flags.number(names.PIPELINE)) * max(1, flags.number(names.CHUNKS))
        each = flags.number(names.PER_CHUNK, 1) * 2
        flags.put(LAYERS, stage_count * each if stage_count > 1 else _SMALL_JOB[LAYERS])
        if "--fp16" not in flags:
            flags.put("--bf16")
        if flags.number(names.EXPERTS):
            flags.put("--disable-bias-linear")  # Megatron's default experts take no bias.
        if graphs.impl_of(flags) == "full_iteration":
            flags.put(names.NO_NAN_CHECK)  # Older releases cannot capture the check.
    for flag, size in _SMALL_JOB.items():
        if not flags.number(flag):
            flags.put(flag, size)


def _fit_communication(job: Job, sizes: Sizes) -> None:
    """Replace or remove the communication settings that ranks on a shared GPU cannot use."""
    flags, connections = job.flags, job.environment.get(_CONNECTIONS, "")
    if connections.isdecimal() and int(connections) > _MOST_CONNECTIONS:
        job.environment[_CONNECTIONS] = str(_MOST_CONNECTIONS)
    if flags.text(_DISPATCHER) == "flex":
        flags.put(_DISPATCHER, "alltoall")
        job.unchecked[_DISPATCHER] = "flex needs a GPU for each rank, so the check uses alltoall"
        if graphs.holds_experts(
            flags
        ):  # With alltoall, only padding gives the experts fixed shapes.
            flags.setdefault("--moe-expert-capacity-factor", ("1.0",))
            flags.put("--moe-pad-expert-input-to-capacity")
    flags.remove(*filter(_OF_FLEX.fullmatch, list(flags)))
    if kinds := flags.get("--cp-comm-type"):
        flags.put("--cp-comm-type", *("p2p" if kind == "a2a+p2p" else kind for kind in kinds))
    for flag in (
        "--num-distributed-optimizer-instances",
        "--expert-num-distributed-optimizer-instances",
    ):
        if flags.number(flag) > 1:
            flags.remove(flag)
            job.unchecked[flag] = "the check uses a single optimizer instance"


def _turn_graphs_on(job: Job) -> None:
    """Turn on graphs in a job that has none, and remove the flags that they do not allow."""
    impl = graphs.impl_of(job.flags)
    if impl in graphs.IMPLS:
        return
    if impl not in ("none", ""):
        raise UsageError(f"{names.IMPL} is {impl!r}. {suggest(impl, graphs.IMPLS)}")
    # FSDP puts hooks on the layers, and TE's graphs refuse a layer that has any.
    impl = "full_iteration" if "--use-megatron-fsdp" in job.flags else "transformer_engine"
    job.flags = graphs.with_impl(job.flags, impl)
    kind = "TE's" if impl == "transformer_engine" else impl
    job.remarks.append(f"The job has no graph flags, so it is checked with {kind} graphs on.")
    for reason, blamed in list(refusals(job.flags)):
        job.unchecked |= {flag: reason for flag in blamed if flag in job.flags}
        job.flags.remove(*blamed)


def _changes(given: Job, fitted: Job) -> dict[str, Any]:
    """Return the old and the new value of each flag and variable that fitting changed."""

    def values(job: Job) -> dict[str, str | bool]:
        flags = {flag: as_written(" ".join(words)) or True for flag, words in job.flags.items()}
        return flags | {k: v for k, v in job.environment.items() if k in fitted.environment}

    before, after = values(given), values(fitted)
    return {
        name: (before.get(name), after.get(name))
        for name in before | after
        if before.get(name) != after.get(name)
    }
