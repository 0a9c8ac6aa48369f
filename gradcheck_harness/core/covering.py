"""Covering arrays: a small set of cases that holds every pair, or triple, of axis values."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations, product
from typing import Any

from .axis import axis_in
from .case import Case
from .catalog import all_axes

Values = Mapping[str, Sequence[Any]]
Build = Callable[[dict[str, Any]], Case | None]
"""Returns the case for a value on each axis, or None where those values cannot run together."""
_Combination = tuple[tuple[str, Any], ...]

_CANDIDATES = 12  # tried for each new case; more gives fewer cases, more slowly
_ATTEMPTS = 400  # random completions tried before a combination counts as impossible


def complete(
    fixed: Mapping[str, Any], values: Values, build: Build, draw: random.Random
) -> dict[str, Any] | None:
    """Choose the other axes so that the case can run and each fixed axis has an effect."""
    defaults = {name: all_axes()[axis_in(name)].default for name in values}
    defaults = {name: default for name, default in defaults.items() if default in values[name]}
    for attempt in range(_ATTEMPTS):
        # Defaults conflict with little, so later attempts lean on them more and more.
        boldness = 0.9 ** (attempt % 40)
        row = {
            name: defaults[name]
            if name in defaults and draw.random() > boldness
            else draw.choice(options)
            for name, options in values.items()
        } | dict(fixed)
        if (case := build(row)) and all(case.is_affected_by(axis_in(name)) for name in fixed):
            return row
    return None


def covering_cases(
    values: Values, strength: int, build: Build, is_avoided: Callable[[Case], bool]
) -> list[Case]:
    """Return cases that together hold each possible combination of `strength` values.

    Avoided cases are replaced only at the end, so that avoiding one case changes no other.
    """
    # The search for a completion tries the same few rows again and again.
    build = _remembering(build)
    varied = [name for name, options in values.items() if len(options) > 1]
    strength = min(strength, len(varied))
    wanted = [
        tuple(zip(names, chosen, strict=True))
        for names in combinations(varied, strength)
        for chosen in product(*(values[name] for name in names))
    ]

    def met_in(row: dict[str, Any], case: Case) -> Iterator[_Combination]:
        settings = [(name, row[name]) for name in varied if case.is_affected_by(axis_in(name))]
        return combinations(settings, strength)

    def build_allowed(row: dict[str, Any]) -> Case | None:
        return case if (case := build(row)) and not is_avoided(case) else None

    first = list(_cover(wanted, values, build, met_in))
    kept = [(row, case) for row, case in first if not is_avoided(case)]
    lost = {c for row, case in first if is_avoided(case) for c in met_in(row, case)}
    lost.difference_update(*(met_in(row, case) for row, case in kept))
    kept += _cover([c for c in wanted if c in lost], values, build_allowed, met_in)
    return [case for _, case in kept]


def _remembering(build: Build) -> Build:
    """Return a function that builds each row only once. All rows must list the axes alike."""
    known: dict[tuple[Any, ...], Case | None] = {}

    def remembered(row: dict[str, Any]) -> Case | None:
        if (key := tuple(row.values())) not in known:
            known[key] = build(row)
        return known[key]

    return remembered


def _cover(
    wanted: Sequence[_Combination],
    values: Values,
    build: Build,
    met_in: Callable[[dict[str, Any], Case], Iterator[_Combination]],
) -> Iterator[tuple[dict[str, Any], Case]]:
    varied = [name for name, options in values.items() if len(options) > 1]
    draw = random.Random(0)
    impossible: set[_Combination] = set()
    uncovered = dict.fromkeys(wanted)

    def gain(row: dict[str, Any]) -> tuple[list[_Combination], float]:
        """Return the combinations that the row newly covers, and their number per process."""
        if not (case := build(row)):
            return [], 0
        covered = [c for c in met_in(row, case) if c in uncovered]
        return covered, len(covered) / case.processes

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
            yield row, case
