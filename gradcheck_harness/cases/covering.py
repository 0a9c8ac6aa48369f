"""Few cases in which every pair, or every triple, of axis values meets."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import Any

from .case import Case, axis_of
from .estimates import processes

Values = Mapping[str, Sequence[Any]]
Build = Callable[[dict[str, Any]], Case | None]
"""Returns the case for a value on each axis, or None where those values cannot run together."""
_Setting = tuple[str, Any]

_CANDIDATES = 12  # tried for each new case; more gives fewer cases, more slowly
_ATTEMPTS = 400  # random completions tried before a combination counts as impossible


def complete(
    fixed: Mapping[str, Any], values: Values, build: Build, draw: random.Random
) -> dict[str, Any] | None:
    """Choose the other axes so that the case can run and each fixed axis has an effect."""
    for attempt in range(_ATTEMPTS):
        # Defaults conflict with little, so later attempts lean on them more and more.
        boldness = 0.9 ** (attempt % 40)
        row = {
            name: axis_of(name).default
            if axis_of(name).default in options and draw.random() > boldness
            else draw.choice(options)
            for name, options in values.items()
        } | dict(fixed)
        if (case := build(row)) and all(axis_of(name).has_effect(case) for name in fixed):
            return row
    return None


def covering_cases(values: Values, strength: int, build: Build) -> Iterator[Case]:
    """Yield cases until each possible combination of `strength` values has been in one."""
    varied = [name for name, options in values.items() if len(options) > 1]
    strength = min(strength, len(varied))
    draw = random.Random(0)
    impossible: set[tuple[_Setting, ...]] = set()
    uncovered = dict.fromkeys(
        tuple(zip(names, chosen, strict=True))
        for names in combinations(varied, strength)
        for chosen in product(*(values[name] for name in names))
    )

    def gain(row: dict[str, Any]) -> tuple[list[tuple[_Setting, ...]], float]:
        """Return what it newly covers, and how much that is for each of its processes."""
        if not (case := build(row)):
            return [], 0
        settings = [(name, row[name]) for name in varied if axis_of(name).has_effect(case)]
        covered = [c for c in combinations(settings, strength) if c in uncovered]
        return covered, len(covered) / processes(case)

    while uncovered:
        target = next(iter(uncovered))
        hopeless = any(pair in impossible for pair in combinations(target, 2))
        row = None if hopeless else complete(dict(target), values, build, draw)
        if row is None:
            if not hopeless:
                impossible.update(
                    pair
                    for pair in combinations(target, 2)
                    if pair == target or not complete(dict(pair), values, build, draw)
                )
            del uncovered[target]
            continue
        best, most = gain(row)
        free = [name for name in varied if name not in dict(target)]
        for name in draw.sample(free, len(free)):
            for value in draw.sample(list(values[name]), min(len(values[name]), _CANDIDATES)):
                covered, worth = gain(row | {name: value}) if value != row[name] else ([], 0)
                if worth > most and target in covered:
                    row, best, most = row | {name: value}, covered, worth
        for combination in best:
            del uncovered[combination]
        if case := build(row):
            yield case
