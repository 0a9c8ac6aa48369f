"""The case of a Megatron job: either counts and sizes from a grid, or a whole fitted job."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from ...core.axis import axis, never, refined
from ...core.errors import UsageError
from ...core.limits import MAX_RANKS
from ...core.values import Kind, choice, named_source, whole
from ...sources.files import WHEEL_SUFFIXES
from ..model_case import ModelCase
from .jobs import dropped, graphs, names
from .jobs.depth import fit_patterns
from .jobs.fit import USUAL_STEPS, prepare_to_run
from .jobs.job import Flags, Job
from .jobs.names import ACCOUNTS, GLOBAL_BATCH, GROUP, LAYERS, MICRO_BATCH, PIPELINE, SEQUENCE
from .jobs.refusals import refusals
from .jobs.sizes import ranks_of, replicas_of, sizes_of
from .jobs.values import require_known
from .trees import is_script, read_entry

_COST_OF_A_RANK = 10_000
_OF_A_WHOLE_JOB = ("steps", "seed", "tolerance", "workload", "dp_size", "megatron_job", "entry")
_AXES = {
    PIPELINE: "pp_size",
    names.CHUNKS: "chunks",
    GLOBAL_BATCH: "microbatches",
    GROUP: "group_size",
    names.STEPS: "steps",
    **dict.fromkeys((LAYERS, names.PER_CHUNK, names.LAYOUT, names.FIRST, names.LAST), "layers"),
    **dict.fromkeys(graphs.SWITCHES, "graph_impl"),
}
_CACHE_SIZE = 8192  # Building a pairwise grid parses the same flags many times.
_RECIPES = {
    "none": "",
    "delayed": "--fp8-format hybrid --fp8-recipe delayed",
    "current": "--fp8-format hybrid --fp8-recipe tensorwise",
    "block": "--fp8-format e4m3 --fp8-recipe blockwise",
    "mxfp8": "--fp8-format e4m3 --fp8-recipe mxfp8",
    "nvfp4": "--fp4-format e2m1 --fp4-recipe nvfp4",
}


@lru_cache(maxsize=_CACHE_SIZE)
def parts_of(text: str) -> tuple[str, ...]:
    """Split the text into its variables and its flags, each flag together with its arguments."""
    return tuple(Job.from_text(text).parts().values())


@lru_cache(maxsize=_CACHE_SIZE)
def _read_further_flags(text: str, _: Path) -> str:
    """Return a grid's further flags in canonical form. Refuse those that another axis sets."""
    job = Job.from_text(text)
    require_known(job)
    for flag in job.flags:
        if flag in _AXES:
            raise UsageError(f"{flag} follows from the axis {_AXES[flag]}. Set that instead.")
        if dropped.is_dropped(flag):
            why = dropped.why_unchecked(flag) or "the check has its own data, schedule and output"
            raise UsageError(f"{flag} cannot be given: {why}. Remove it.")
    return str(job)


def _read_whole_job(text: str, _: Path) -> str:
    """Return a fitted job in canonical form, without the flags that no check uses, like
    `--save`."""
    job = Job.from_text(text)
    job.flags = dropped.own_flags(job.flags)
    require_known(job)
    if LAYERS not in job.flags or graphs.impl_of(job.flags) not in graphs.IMPLS:
        raise UsageError(
            "this is not a fitted job. `gradcheck megatron` makes one from your flags."
        )
    return str(job)


@dataclass(frozen=True, slots=True)
class MegatronCase(ModelCase):
    """A job that Megatron itself trains."""

    axis_order = (
        "chunks microbatches layers graph_source pp_size group_size hidden_size heads seq_len "
        "batch_size dtype recipe dropout steps seed tolerance workload "
    )

    steps: int = refined(ModelCase.axes()["steps"], default=USUAL_STEPS)
    graph_impl: str = axis(
        "transformer_engine",
        choice(*graphs.IMPLS, aliases={"te": "transformer_engine"}),
        "graphing",
        "Which implementation of CUDA graphs Megatron uses",
        details="This is Megatron's `--cuda-graph-impl`",
        draws=(),
        shrinks=never,
    )
    dp_size: int = axis(
        1,
        whole(1, MAX_RANKS),
        "shape",
        "Megatron's data-parallel size",
        details="It is raised if expert parallelism needs more ranks",
    )
    megatron_flags: str = axis(
        "",
        Kind(_read_further_flags, separator=None, parts=parts_of, holds_secrets=True),
        "feature",
        "Additional Megatron flags, which both runs get",
        details="They may include environment variables, such as `NVTE_FUSED_ATTN=0`",
        ownership="implied",
        shrinks=never,
    )
    megatron_job: str = axis(
        "",
        Kind(_read_whole_job, separator=None, holds_secrets=True),
        "feature",
        "All the flags of a fitted job, which replace the axes for counts and sizes",
        details="[`gradcheck megatron`](megatron.md) produces this value. Giving it also sets "
        "`workload`",
        ownership="implied",
        shrinks=never,
    )
    entry: str = axis(
        "",
        Kind(read_entry),
        "feature",
        "The Megatron to run instead of the installed one: the training script of a checkout or "
        "fork, a checkout's folder, or CHECKOUT@REVISION",
        details="See [which Megatron runs](megatron.md#which-megatron-runs)",
        ownership="implied",
        shrinks=never,
    )

    def is_affected_by(self, name: str) -> bool:
        if name == "graph_source":
            return self.impl == "transformer_engine" or _may_run_whole(self.graph_source)
        return name in (_OF_A_WHOLE_JOB if self.megatron_job else self.axes())

    def check_limits(self) -> None:
        if not self.megatron_job:
            super(MegatronCase, self).check_limits()

    def why_refused(self) -> str | None:
        """Return why the case cannot run, or None.

        Megatron's rules for flags are checked only for a grid's case. A user's whole job is left
        for Megatron itself to validate.
        """
        if self.graph_source == "torch":
            return "Megatron calls TE's make_graphed_callables, and never torch's"
        if self.steps <= (warm_up := self.job.flags.number(names.WARM_UP)):
            return f"Megatron captures only after its {warm_up} warm-up steps"
        if self.processes > MAX_RANKS:
            return f"the job has more than the limit of {MAX_RANKS} ranks"
        if self.megatron_job:
            return None
        group = self.group_size or self.pp_size
        rest = self.microbatches % group
        fits_groups = self.pp_size <= group <= self.microbatches and not 0 < rest < self.pp_size
        reasons = [refusal.reason for refusal in refusals(self.job.flags)]
        if self.chunks > 1 and not fits_groups:
            reasons.append("Megatron's virtual stages need groups of at least pp_size microbatches")
        if self.dtype == "fp64":
            reasons.append("Megatron has no fp64")
        return next(iter(reasons), None)

    def why_gpu(self) -> str | None:
        return None if self.entry else "Megatron needs a GPU"

    @property
    def job(self) -> Job:
        """The job of the graphed run. The object is cached and shared, so do not modify it."""
        return _job_of(self)

    def written_job(self) -> Job:
        """Return the whole job, or a grid's further flags, as a copy that may be modified."""
        return Job.from_text(self.megatron_job or self.megatron_flags)

    def with_written_job(self, job: Job) -> "MegatronCase":
        """Return the case with this in place of its `written_job`, which is not fitted again."""
        if self.megatron_job:
            return replace(self, megatron_job=str(job))
        return replace(self, megatron_flags=str(job))

    @property
    def impl(self) -> str:
        """The job's `--cuda-graph-impl`."""
        return graphs.impl_of(self.job.flags) if self.megatron_job else self.graph_impl

    @property
    def loaded_code(self) -> str:
        return self.entry or "megatron-core"

    @property
    def quantized(self) -> bool:
        return recipe_of(self.job.flags) is not None

    @property
    def tree(self) -> str:
        return "" if is_script(self.entry) else self.entry

    @property
    def processes(self) -> int:
        return ranks_of(sizes_of(self.job.flags, self.dp_size))

    @property
    def cost(self) -> int:
        return _COST_OF_A_RANK * self.processes


def _may_run_whole(source: str) -> bool:
    """Return whether a graph source may replace TE's layers too, which every job uses."""
    return not named_source(source) and not source.endswith((".py", *WHEEL_SUFFIXES))


@lru_cache(maxsize=256)
def _job_of(case: MegatronCase) -> Job:
    job = case.written_job()
    if not case.megatron_job:
        job.environment.setdefault("TORCHDYNAMO_DISABLE", "1")  # Compiling doubles the time.
        flags = _grid_flags(case, job.flags)
        job.flags = graphs.with_impl(flags, case.graph_impl)
        if names.MODULES in flags:  # Keep the flag even if this implementation takes no modules.
            job.flags[names.MODULES] = flags[names.MODULES]
    if case.seed:
        job.flags.put("--seed", case.seed)
    prepare_to_run(job, case.steps)
    return job


def _grid_flags(case: MegatronCase, further: Flags) -> Flags:
    """Return the flags for a grid's counts and sizes, combined with the `further` flags."""
    dtype = {"auto": "--bf16", "bf16": "--bf16", "fp16": "--fp16"}.get(case.dtype, "")
    own = Job.from_text(
        f"--hidden-size {case.hidden_size} --num-attention-heads {case.heads} "
        f"{SEQUENCE} {case.seq_len} {MICRO_BATCH} {case.batch_size} {PIPELINE} {case.pp_size} "
        f"--attention-dropout {case.dropout} --hidden-dropout {case.dropout} "
        f"--position-embedding-type rope {dtype} {_RECIPES[case.recipe]} {names.NO_NAN_CHECK}"
    ).flags
    if "--fp16" in further:
        own.remove("--bf16")
    flags = own.overridden(further)
    if len(case.layers) > 1:
        stages = "|".join("t" * count for count in case.layers for _ in range(case.pp_size))
        flags.put(names.LAYOUT, f"E{stages}{'m' * flags.number(names.PREDICTION_LAYERS)}L")
    elif case.chunks > 1:
        flags.put(names.CHUNKS, case.chunks)
    if case.group_size:
        flags.put(GROUP, case.group_size)
    flags.put(LAYERS, case.total_layers * case.pp_size - sum(flag in flags for flag in ACCOUNTS))
    flags.put(names.POSITIONS, flags.number(SEQUENCE))
    replicas = replicas_of(sizes_of(flags, case.dp_size))
    flags.put(GLOBAL_BATCH, case.microbatches * flags.number(MICRO_BATCH) * replicas)
    fit_patterns(flags, flags.number(LAYERS))
    return flags


def recipe_of(flags: Flags) -> str | None:
    """Return the value on the axis `recipe` that these flags stand for, if any."""
    if "--fp4-format" in flags:
        return "nvfp4"
    wanted = f"--fp8-recipe {flags.text('--fp8-recipe')}"
    named = (name for name, words in _RECIPES.items() if words.endswith(wanted))
    return next(named, None) if "--fp8-format" in flags else None
