"""Variants of a job with flags removed or replaced, for the search after a failure.

Each variant is returned as the new values of the case's axes, for `Case.changed`.
"""

from typing import Any

from ...core.errors import UsageError
from .case import MegatronCase
from .jobs import graphs, names
from .jobs.fit import fit
from .jobs.job import Job
from .jobs.sizes import DATA, NEEDED_BY, ranks_of, sizes_of

_NO_COMPILER = "TORCHDYNAMO_DISABLE"
_IN_EVERY_JOB = (
    *(names.LAYERS, names.HIDDEN, names.HEADS, names.SEQUENCE, names.POSITIONS, names.WARM_UP),
    *(names.MICRO_BATCH, names.GLOBAL_BATCH, *graphs.SWITCHES),
    *("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "CUBLAS_WORKSPACE_CONFIG", _NO_COMPILER),
    *("MAMBA_DETERMINISTIC", "CAUSAL_CONV1D_DETERMINISTIC", *names.HYBRID_PATTERNS),
    *(names.DECAY_STYLE, names.BUCKET_SIZE, "--loss-scale-window"),
    *("--mamba-num-heads", "--mamba-num-groups"),
)
_OF_EXPERTS = ("--moe-", "--expert-", *NEEDED_BY[names.EXPERT])


def optional_parts(case: MegatronCase) -> dict[str, str]:
    """Map the name of each flag and variable that could be removed to its text as typed."""
    job = case.written_job()
    if not case.megatron_job:
        return job.parts()
    parts = {name: text for name, text in job.parts().items() if name not in _IN_EVERY_JOB}
    if not job.flags.number("--eval-iters"):
        parts = {name: text for name, text in parts.items() if not name.startswith("--eval-i")}
    if max(job.flags.number(names.TENSOR), job.flags.number(names.CONTEXT)) > 1:
        parts.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    needed = case.processes > ranks_of(sizes_of(job.flags))
    return parts | ({DATA: f"data parallelism over {case.dp_size} ranks"} if needed else {})


def without(case: MegatronCase, parts: set[str]) -> dict[str, Any]:
    """Return the change that removes these flags and variables, and those that depend on them."""
    job = case.written_job()
    job.environment = {k: v for k, v in job.environment.items() if k not in parts}
    job.flags.remove(*parts, *(flag for kind in parts for flag in NEEDED_BY.get(kind, ())))
    if names.EXPERTS in parts:
        job.flags.remove(*(flag for flag in list(job.flags) if flag.startswith(_OF_EXPERTS)))
        job.flags = graphs.without_expert_modules(job.flags)
    if "--eval-interval" in parts and case.megatron_job:
        job.flags.remove("--eval-iters")
    return _change_to(case, job, 1 if DATA in parts else case.dp_size)


def uncompiled(case: MegatronCase) -> MegatronCase:
    """Return the case with Megatron's compiled functions turned off, which halves its time."""
    job = case.written_job()
    job.environment[_NO_COMPILER] = "1"
    return case.with_written_job(job) if case.megatron_job else case


def with_impl(case: MegatronCase, impl: str) -> dict[str, Any]:
    """Return the change that selects this implementation of graphs."""
    if not case.megatron_job:
        return {"graph_impl": impl}
    job = case.written_job()
    return _change_to(case, Job(graphs.with_impl(job.flags, impl), job.environment), case.dp_size)


def with_flags(case: MegatronCase, text: str) -> dict[str, Any]:
    """Return the change that adds the flags in `text`, overriding the job's own."""
    job, more = case.written_job(), Job.from_text(text).flags
    job.flags = job.flags.overridden(more)
    if "--bf16" in more:
        job.flags.remove("--fp16")
    return _change_to(case, job, case.dp_size) | ({"dtype": "auto"} if "--bf16" in more else {})


def _change_to(case: MegatronCase, job: Job, replicas: int) -> dict[str, Any]:
    """Return the change that gives the case this job. A whole job is fitted again first."""
    if not case.megatron_job:
        return {"megatron_flags": str(job)}
    job.world_size = ranks_of(sizes_of(job.flags, replicas))
    try:
        return fit(job, job.world_size, case.steps, case.entry).axes()
    except UsageError:
        return {}  # The flags make no valid job, so nothing changes.
