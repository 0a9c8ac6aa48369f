"""Pipeline schedules, in the notation of TE's `_order` argument.

An order lists one step's passes, with chunks counted from 1. `k` is chunk k's next forward pass,
`-k` is its oldest pending backward pass, and `-k-0.5` is the delayed weight gradient of its latest
backward pass. For example, `(1, 2, -2, -1)` takes one microbatch through two chunks and back.
"""

import random
from collections import Counter
from typing import Literal, NamedTuple

from ...core.errors import UsageError

Order = tuple[float, ...]
Action = Literal["forward", "backward", "wgrad"]


class Pass(NamedTuple):
    """One entry of an order. Chunks and microbatches count from 0 here."""

    action: Action
    chunk: int
    microbatch: int


def passes(order: Order) -> list[Pass]:
    """Return the action, chunk and microbatch of each entry in the order."""
    seen: Counter[float] = Counter()
    result = []
    for entry in order:
        action: Action = "forward" if entry > 0 else "backward" if entry == int(entry) else "wgrad"
        result.append(Pass(action, abs(int(entry)) - 1, seen[entry]))
        seen[entry] += 1
    return result


def interleaved(chunks: int, microbatches: int, size: int, rank: int, group_size: int) -> Order:
    """Return Megatron-Core's schedule for one rank of `size`. With one chunk, it is 1F1B."""
    forwards = [
        chunk
        for start in range(0, microbatches, group_size)
        for chunk in range(1, chunks + 1)
        for _ in range(min(group_size, microbatches - start))
    ]
    backwards = [chunk - chunks - 1 for chunk in forwards]
    later_ranks = size - rank - 1
    warmup = later_ranks if chunks == 1 else 2 * later_ranks + (chunks - 1) * group_size
    steady = list(zip(forwards[warmup:], backwards, strict=False))
    return (*forwards[:warmup], *(e for pair in steady for e in pair), *backwards[len(steady) :])


def gpipe(chunks: int, microbatches: int) -> Order:
    """Return the order that runs all forward passes before any backward pass."""
    return (*range(1, chunks + 1),) * microbatches + (*range(-chunks, 0),) * microbatches


def one_at_a_time(chunks: int, microbatches: int) -> Order:
    """Return the order that takes each microbatch forward and back before the next one starts."""
    return (*range(1, chunks + 1), *range(-chunks, 0)) * microbatches


def random_order(chunks: int, microbatches: int, seed: int) -> Order:
    """Return a random order in which every pass follows the pass that feeds it."""
    draw = random.Random(seed)
    route = one_at_a_time(chunks, 1)
    waiting = [microbatches] + [0] * len(route)  # how many microbatches wait at each pass
    order = []
    while ready := [stop for stop in range(len(route)) if waiting[stop]]:
        # An id must give the same order in every Python version, which only random() promises.
        stop = ready[int(draw.random() * len(ready))]
        waiting[stop] -= 1
        waiting[stop + 1] += 1
        order.append(route[stop])
    return tuple(order)


def with_weight_gradients(order: Order, late: bool) -> Order:
    """Return the order with an entry for the delayed weight gradient of each backward pass.

    The entry directly follows its backward pass. If `late`, it comes just before the same chunk's
    next backward pass instead, or at the end of the step.
    """
    result: list[float] = []
    pending: list[float] = []
    for entry in order:
        if entry - 0.5 in pending:
            pending.remove(entry - 0.5)
            result.append(entry - 0.5)
        result.append(entry)
        if entry < 0:
            (pending if late else result).append(entry - 0.5)
    return (*result, *pending)


def without_weight_gradients(order: Order) -> Order:
    """Return the order with only its forward and backward passes."""
    return tuple(entry for entry in order if entry == int(entry))


def counts(order: Order) -> tuple[int, int]:
    """Return the numbers of chunks and microbatches. Raise `UsageError` if the order cannot run."""
    if any(abs(entry) < 1 or (entry > 0 and entry != int(entry)) for entry in order):
        raise UsageError("impossible order: entries are k, -k or -k-0.5, with chunks from 1.")
    chunks = max(abs(int(entry)) for entry in order)
    delayed = order != without_weight_gradients(order)
    done: Counter[float] = Counter()
    for position, entry in enumerate(order, 1):
        earlier_pass = chunks if entry == -chunks else entry - 1
        needed = earlier_pass if entry == int(entry) else entry + 0.5
        if needed and done[needed] <= done[entry]:
            raise UsageError(
                f"impossible order: entry {position} ({entry}) needs an earlier {int(needed)}. "
                "A microbatch goes forward through chunks 1, 2, ... and then back."
            )
        if delayed and entry < 0 and entry == int(entry) and done[entry - 0.5] < done[entry]:
            raise UsageError(
                f"impossible order: entry {position} ({entry}) comes before the {entry - 0.5} of "
                "that chunk's previous backward. Move the weight gradient earlier."
            )
        done[entry] += 1
    expected = one_at_a_time(chunks, 1)
    for entry in with_weight_gradients(expected, late=False) if delayed else expected:
        if done[entry] != done[1]:
            raise UsageError(
                f"impossible order: 1 occurs {done[1]} times and {entry} occurs {done[entry]} "
                "times. Every microbatch must make every pass."
            )
    return chunks, done[1]
