"""Fitting the layers to a pipeline: its virtual stages and its uneven ends stay."""

import re

from ....core.errors import UsageError
from ....core.limits import MAX_LAYERS
from .job import Flags, Job
from .names import ACCOUNTS, CHUNKS, FIRST, GROUP, LAST, LAYERS, LAYOUT, PER_CHUNK, PIPELINE

_WITHOUT_PIPELINE = 4  # layers: a first, a last and two between
_PLAIN_SENDS = "--no-overlap-p2p-communication"
_NEEDS_MIDDLE = "it needs a pipeline of three stages or more; raise --ranks"


def stages(flags: Flags) -> list[str]:
    """Return the letters of each stage of the layout, chunk by chunk and then rank by rank."""
    text = re.sub(r"[\\,\s]", "", flags.text(LAYOUT))
    for repeat in (r"\(([^)]+)\)\*(\d{1,4})", r"(.)\*(\d{1,4})"):
        if len(text) <= MAX_LAYERS:
            text = re.sub(repeat, lambda found: found[1] * int(found[2]), text)
    if not re.fullmatch(r"E[t|]*[m|]*L", text) or len(text) > MAX_LAYERS:
        raise UsageError(
            f"{LAYOUT} is {flags.text(LAYOUT)!r}. Megatron takes one such as Et|(tt|)*6mL, of up "
            f"to {MAX_LAYERS:,} layers."
        )
    return text.split("|")


def chunks_of(flags: Flags) -> int:
    """Return the virtual stages of each rank."""
    ranks = max(1, flags.number(PIPELINE))
    if LAYOUT in flags:
        return _share(len(stages(flags)), ranks, f"the stages of {LAYOUT}", PIPELINE)
    if PER_CHUNK in flags:
        per_round = ranks * flags.number(PER_CHUNK)
        return _share(_slots(flags), per_round, LAYERS, f"{PIPELINE} × {PER_CHUNK}")
    return max(1, flags.number(CHUNKS))


def wants_middle_stage(flags: Flags) -> bool:
    has_own_stage = LAYOUT in flags and any("m" in stage for stage in stages(flags)[:-1])
    return has_own_stage or (_PLAIN_SENDS in flags and chunks_of(flags) > 1)


def fit_depth(job: Job, own: Flags) -> None:
    """The job has its fitted pipeline already, and `own` is the job as it was given."""
    flags = job.flags
    ranks, chunks = max(1, flags.number(PIPELINE)), min(chunks_of(own), 2)
    if ranks == 1:
        flags.remove(LAYOUT, CHUNKS, PER_CHUNK, FIRST, LAST, GROUP, *ACCOUNTS)
        flags.put(LAYERS, min(own.number(LAYERS), _WITHOUT_PIPELINE))
        return
    if LAYOUT in flags:
        _fit_layout(job, ranks, chunks)
    elif FIRST in flags or LAST in flags:
        _fit_ends(flags, own, ranks, chunks)
    else:
        _fit_even(flags, own, ranks, chunks)
    if CHUNKS in flags:
        flags.put(CHUNKS, chunks)
    if GROUP in flags:
        flags.put(GROUP, ranks * (2 if own.number(GROUP) > own.number(PIPELINE) else 1))
    if _PLAIN_SENDS in flags and chunks > 1 and ranks < 3:
        flags.remove(_PLAIN_SENDS)
        job.unchecked[_PLAIN_SENDS] = _NEEDS_MIDDLE


def _fit_even(flags: Flags, own: Flags, ranks: int, chunks: int) -> None:
    stage_count = own.number(PIPELINE) * chunks_of(own)
    each = _share(_slots(own), stage_count, LAYERS, "the pipeline's stages")
    taken = _slots(own) - own.number(LAYERS)  # by the embedding and the loss
    if ranks * chunks <= taken:  # no stage is left whole
        each = 3 if each > 2 or stage_count > taken else each
    else:
        each = min(each, 2)
    flags.put(LAYERS, ranks * chunks * each - taken)
    if PER_CHUNK in flags:
        flags.put(PER_CHUNK, each)


def _fit_ends(flags: Flags, own: Flags, ranks: int, chunks: int) -> None:
    ends = [flag for flag in (FIRST, LAST) if flag in own]
    rest = own.number(LAYERS) - sum(map(own.number, ends))
    counts = [_share(own.number(flag), chunks_of(own), flag, CHUNKS) for flag in ends]
    others = (own.number(PIPELINE) - len(ends)) * chunks_of(own)
    middle = _share(rest, others, "the other layers", "the other stages") if rest or others else 0
    fitted = _few([*counts, *[middle] * (ranks - len(ends))], max(*counts, middle))
    for flag, count in zip(ends, fitted, strict=False):
        flags.put(flag, count * chunks)
    flags.put(LAYERS, sum(fitted) * chunks)


def _fit_layout(job: Job, ranks: int, chunks: int) -> None:
    own = stages(job.flags)
    kept = [*own[: ranks * chunks - 2], *own[-2:]] if ranks * chunks > 2 else [own[0], own[-1]]
    counts = _few([stage.count("t") for stage in kept], max(stage.count("t") for stage in own))
    predicting = [stage.count("m") for stage in kept]
    if (total := "".join(own).count("m")) and (sum(predicting) < total or any(predicting[::ranks])):
        predicting = [0] * (len(kept) - 1) + [total]
        job.unchecked[LAYOUT] = f"multi-token prediction has a stage of its own: {_NEEDS_MIDDLE}"
    layout = "|".join("t" * t + "m" * m for t, m in zip(counts, predicting, strict=True))
    job.flags.put(LAYOUT, f"E{layout}L")
    job.flags.put(LAYERS, sum(counts))


def _few(counts: list[int], largest: int) -> list[int]:
    """Keep which stages have more layers than which, and two in one if any stage had."""
    several = sorted({count for count in counts if count > 1})
    fitted = [min(2 + several.index(count), 4) if count > 1 else count for count in counts]
    return fitted if several else [max(fitted[0], min(largest, 2)), *fitted[1:]]


def _slots(flags: Flags) -> int:
    return flags.number(LAYERS) + sum(flag in flags for flag in ACCOUNTS)


def _share(count: int, parts: int, what: str, by: str) -> int:
    if count <= 0 or parts <= 0 or count % parts:
        raise UsageError(
            f"{what} ({count}) cannot be shared out evenly by {by} ({parts}), so Megatron would "
            "refuse this job too. Change one of them, in the file or after `--`."
        )
    return count // parts
