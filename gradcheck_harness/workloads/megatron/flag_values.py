"""Parsing the values of the axes `megatron_flags` and `megatron_job`."""

from functools import lru_cache
from pathlib import Path

from ...core.errors import UsageError
from .jobs import dropped, graphs, names
from .jobs.fit import require_known
from .jobs.job import Flags, Job
from .jobs.names import GLOBAL_BATCH, GROUP, LAYERS, PIPELINE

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
RECIPES = {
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
def read_further_flags(text: str, _: Path) -> str:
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


def read_whole_job(text: str, _: Path) -> str:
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


def recipe_of(flags: Flags) -> str | None:
    """Return the value on the axis `recipe` that these flags stand for, if any."""
    if "--fp4-format" in flags:
        return "nvfp4"
    wanted = f"--fp8-recipe {flags.text('--fp8-recipe')}"
    named = (name for name, words in RECIPES.items() if words.endswith(wanted))
    return next(named, None) if "--fp8-format" in flags else None
