"""The Megatron job that a case stands for."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from ...core.errors import UsageError
from ...core.limits import MAX_RANKS
from .jobs import dropped, graphs, names
from .jobs.fit import prepare_to_run, require_known
from .jobs.job import Flags, Job
from .jobs.names import ACCOUNTS, GLOBAL_BATCH, GROUP, LAYERS, MICRO_BATCH, PIPELINE, SEQUENCE
from .jobs.parallel import ranks_of, replicas_of, sizes_of
from .jobs.patterns import fit_patterns
from .jobs.refusals import refusals

if TYPE_CHECKING:
    from ...core.case import Case

_AXES = {
    PIPELINE: "pp_size",
    names.CHUNKS: "chunks",
    GLOBAL_BATCH: "microbatches",
    GROUP: "group_size",
    names.STEPS: "steps",
    **dict.fromkeys((LAYERS, names.PER_CHUNK, names.LAYOUT, names.FIRST, names.LAST), "layers"),
    **dict.fromkeys(graphs.SWITCHES, "graph_impl"),
}
_SET_FOR_EVERY_WORKER = "NVTE_ALLOW_NONDETERMINISTIC_ALGO"
_TRIED_LATELY = 8192  # a pairwise grid tries the same flags again and again
_RECIPES = {
    "none": "",
    "delayed": "--fp8-format hybrid --fp8-recipe delayed",
    "current": "--fp8-format hybrid --fp8-recipe tensorwise",
    "block": "--fp8-format e4m3 --fp8-recipe blockwise",
    "mxfp8": "--fp8-format e4m3 --fp8-recipe mxfp8",
    "nvfp4": "--fp4-format e2m1 --fp4-recipe nvfp4",
}


@lru_cache(maxsize=_TRIED_LATELY)
def parts_of(text: str) -> tuple[str, ...]:
    """Return each variable, and each flag with its words."""
    return tuple(Job.from_text(text).parts().values())


@lru_cache(maxsize=_TRIED_LATELY)
def read_further_flags(text: str, _: Path) -> str:
    job = Job.from_text(text)
    require_known(job)
    for flag in job.flags:
        if flag in _AXES:
            raise UsageError(f"{flag} follows from the axis {_AXES[flag]}. Set that instead.")
        if dropped.is_dropped(flag):
            why = dropped.why_unchecked(flag) or "the check has its own data, schedule and output"
            raise UsageError(f"{flag} cannot be given: {why}. Remove it.")
    return str(job)


def read_whole_job(text: str, _: Path) -> str:
    """Whatever it holds of what is dropped, such as `--save`, goes."""
    job = Job.from_text(text)
    job.flags = dropped.own_flags(job.flags)
    require_known(job)
    if LAYERS not in job.flags or graphs.impl_of(job.flags) not in graphs.IMPLS:
        raise UsageError("this is no fitted job. `gradcheck megatron` makes one from your flags.")
    return str(job)


@lru_cache(maxsize=256)
def job_of(case: "Case") -> Job:
    """Return the graphed run. It is shared, so leave it as it is."""
    job = Job.from_text(case.megatron_job or case.megatron_flags)
    if not case.megatron_job:
        job.environment.setdefault("TORCHDYNAMO_DISABLE", "1")  # compiling would double its time
        flags = _grid_flags(case, job.flags)
        job.flags = graphs.with_impl(flags, case.graph_impl)
        if names.MODULES in flags:  # as given, also where this kind of graphs takes none
            job.flags[names.MODULES] = flags[names.MODULES]
    if case.seed:
        job.flags.put("--seed", case.seed)
    prepare_to_run(job, case.steps)
    return job


def impl_for(case: "Case") -> str:
    return graphs.impl_of(job_of(case).flags) if case.megatron_job else case.graph_impl


def recipe_of(flags: Flags) -> str | None:
    """Return its name on the axis `recipe`."""
    if "--fp4-format" in flags:
        return "nvfp4"
    wanted = f"--fp8-recipe {flags.text('--fp8-recipe')}"
    named = (name for name, words in _RECIPES.items() if words.endswith(wanted))
    return next(named, None) if "--fp8-format" in flags else None


def ranks_for(case: "Case") -> int:
    return ranks_of(sizes_of(job_of(case).flags, case.dp_size))


def variables_to_import_with(cases: Sequence["Case"]) -> dict[str, str]:
    """Return those that all the jobs set alike. Else each rank must import torch and TE again."""
    if not cases or not all(case.is_job for case in cases):
        return {}
    common = set.intersection(*({*job_of(case).environment.items()} for case in cases))
    return {
        name: value
        for name, value in sorted(common)
        if dropped.may_be_read_at_import(name) and name != _SET_FOR_EVERY_WORKER
    }


def why_refused(case: "Case") -> str | None:
    """A user's own job is left for Megatron to judge."""
    if case.graph_source == "torch":
        return "Megatron calls TE's make_graphed_callables, and never torch's"
    if case.steps <= (warm_up := job_of(case).flags.number(names.WARM_UP)):
        return f"Megatron captures only after its {warm_up} warm-up steps"
    if ranks_for(case) > MAX_RANKS:
        return f"the job has more than the limit of {MAX_RANKS} ranks"
    if case.megatron_job:
        return None
    group = case.group_size or case.pp_size
    rest = case.microbatches % group
    fits_groups = case.pp_size <= group <= case.microbatches and not 0 < rest < case.pp_size
    reasons = [refusal.reason for refusal in refusals(job_of(case).flags)]
    if case.chunks > 1 and not fits_groups:
        reasons.append("Megatron's virtual stages need groups of at least pp_size microbatches")
    if case.dtype == "fp64":
        reasons.append("Megatron has no fp64")
    return next(iter(reasons), None)


def _grid_flags(case: "Case", further: Flags) -> Flags:
    dtype = {"auto": "--bf16", "bf16": "--bf16", "fp16": "--fp16"}.get(case.dtype, "")
    own = Job.from_text(
        f"--hidden-size {case.hidden_size} --num-attention-heads {case.heads} "
        f"{SEQUENCE} {case.seq_len} {MICRO_BATCH} {case.batch_size} {PIPELINE} {case.pp_size} "
        f"--attention-dropout {case.dropout} --hidden-dropout {case.dropout} "
        f"--position-embedding-type rope {dtype} {_RECIPES[case.recipe]}"
    ).flags
    if "--fp16" in further:
        own.remove("--bf16")
    flags = own.overridden(further)
    if len(case.layers) > 1:
        stages = "|".join("t" * count for count in case.layers for _ in range(case.pp_size))
        flags.put(names.LAYOUT, f"E{stages}{'m' * flags.number('--mtp-num-layers')}L")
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
