"""Grids: lists of values per axis, and the cases that they stand for."""

import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product
from typing import Any

from .axis import Axis, axis_in
from .case import Case, Expectation, Misfit, Planned, flag_name
from .catalog import all_axes
from .covering import covering_cases
from .errors import UsageError, error_prefix
from .ids import case_id, id_values
from .limits import MAX_CASES, MAX_COMBINATIONS
from .workload import make_case

Values = Mapping[str, list[Any]]


@dataclass(frozen=True)
class Grid:
    """Lists of values by axis. The cases are their product, or a covering subset of it."""

    values: Values
    origin: str = ""
    """Where the grid was written, for error messages."""
    expected: Expectation | None = None
    strength: int | None = None
    """2 for pairwise coverage, 3 for three-way, None for the full product."""
    exclude: Sequence[Values] = ()
    flags: tuple[str, ...] = ()
    """The axes whose values came from overrides."""
    avoid: Sequence[Values] = ()
    """Patterns that are left out like `exclude`, but only after the other cases are chosen."""

    def overridden(self, overrides: Values) -> "Grid":
        """Return the grid with the values of some flags in place of its own."""
        replaced = {*overrides, *(name for key in overrides for name in _axis_of(key).replaces)}
        values = {k: v for k, v in self.values.items() if axis_in(k) not in replaced}
        return replace(self, values=values | dict(overrides), flags=tuple(overrides))


DEFAULT_GRID = Grid({"chunks": [1, 2, 3], "microbatches": [1, 2, 4], "layers": [(1,), (2,), (3,)]})


def case_grid(text: str) -> Grid:
    """Return the grid of the one case with this id, whose values flags may then override."""
    return Grid({name: [value] for name, value in id_values(text).items()})


def plan(grids: Sequence[Grid]) -> list[Planned]:
    """Return the distinct cases of all grids. Raise `UsageError` if there are none or too many."""
    sizes = [_size(grid) for grid in grids]
    if sum(sizes) > MAX_CASES:
        largest = grids[sizes.index(max(sizes))]
        raise UsageError(
            f"{_prefix(largest)}{sum(sizes):,} cases are over the limit of {MAX_CASES:,}. "
            'Use fewer values, or coverage = "pairwise".'
        )
    planned: dict[Case, Planned] = {}
    # A flag applies to every grid but may suit only some, so its values are checked over all grids.
    of_flags = _Pairing()
    for grid in grids:
        pairing = of_flags if grid.flags else _Pairing()
        with error_prefix(_prefix(grid)):
            cases = _cases(grid, pairing)
            if not grid.flags:
                pairing.check(grid.values, bool(cases))
            ignored = tuple(
                axis_in(name)
                for name, values in grid.values.items()
                if values != [_axis_of(name).default]
                and not any(case.is_affected_by(axis_in(name)) for case in cases)
            )
            for case in cases:
                item = Planned(case, len(planned), grid.expected, ignored)
                earlier = planned.setdefault(case, item)
                if (earlier.expected is None) != (grid.expected is None):
                    raise UsageError(
                        f"{case_id(case)} is expected to fail in one grid and to pass in another. "
                        "Remove it from one, or drop the flag that makes both grids contain it."
                    )
    of_flags.check({name for grid in grids for name in grid.flags}, bool(planned))
    return list(planned.values())


def ignored_values(planned: Sequence[Planned]) -> list[str]:
    """Return a warning for each axis whose given value had no effect in some grid."""
    counts = Counter(name for item in planned for name in dict.fromkeys(item.ignored))
    return [
        f"{flag_name(name)} has no effect on {'these' if count == len(planned) else count} "
        f"cases, and was left at its default there. See `{name}` in docs/axes.md."
        for name, count in counts.items()
    ]


class _Pairing:
    """Tracks which values have made a valid case, and why the others have not."""

    def __init__(self) -> None:
        self._paired: set[tuple[str, Any]] = set()
        self._obstacles: dict[tuple[str, Any], str] = {}

    def make(self, row: dict[str, Any]) -> Case | None:
        try:
            case = make_case(row)
        except Misfit as misfit:
            for setting in row.items():
                self._obstacles.setdefault(setting, str(misfit))
            return None
        self._paired.update(row.items())
        return case

    def check(self, axes: Container[str], any_case: bool) -> None:
        """Raise if a value of these axes is in no valid case, since it would go unchecked."""
        for (name, value), obstacle in self._obstacles.items():
            if (name, value) not in self._paired and (name in axes or not any_case):
                raise UsageError(obstacle)
        if not any_case:
            raise UsageError("the grid is empty: all its cases are excluded or cannot run.")


def _prefix(grid: Grid) -> str:
    return f"{grid.origin}: " if grid.origin else ""


def _spelled_out(grid: Grid) -> dict[str, list[Any]]:
    """Return the values in the order of the axes, with words such as `all` spelled out."""
    keys = sorted(grid.values, key=lambda key: list(all_axes()).index(axis_in(key)))
    expanding = {key: _axis_of(key).expands for key in keys}
    return {
        key: expand(grid.values) if expand else grid.values[key]
        for key, expand in expanding.items()
    }


def _axis_of(key: str) -> Axis:
    return all_axes()[axis_in(key)]


def _size(grid: Grid) -> int:
    lengths = [len(options) for options in _spelled_out(grid).values() if len(options) > 1]
    if grid.strength is None or len(lengths) <= grid.strength:
        return math.prod(lengths)
    to_cover = sum(map(math.prod, combinations(lengths, grid.strength)))
    if to_cover > MAX_COMBINATIONS:
        raise UsageError(
            f"{_prefix(grid)}{to_cover:,} combinations to cover are over the limit of "
            f"{MAX_COMBINATIONS:,}. Use fewer values."
        )
    return math.prod(sorted(lengths)[-grid.strength :])


def _has_any(case: Case, key: str, options: list[Any]) -> bool:
    """Return whether the case's value is among the options.

    A value that is a list of settings matches an option if it holds all of that option's settings.
    """
    value, parts = case.value(axis_in(key)), _axis_of(key).kind.parts
    if parts is None or not value:
        return value in options
    return any(option and {*parts(option)} <= {*parts(value)} for option in options)


def _matches(patterns: Sequence[Values], case: Case) -> bool:
    return any(
        all(_has_any(case, name, options) for name, options in pattern.items())
        for pattern in patterns
    )


def _cases(grid: Grid, pairing: _Pairing) -> list[Case]:
    values = _spelled_out(grid)
    # The largest case comes first, so that one over the limits is refused before any expansion.
    _Pairing().make({name: max(options) for name, options in values.items()})

    is_avoided = partial(_matches, grid.avoid)

    def build(row: dict[str, Any]) -> Case | None:
        case = pairing.make(row)
        return None if case and _matches(grid.exclude, case) else case

    def build_runnable(row: dict[str, Any]) -> Case | None:
        case = build(row)
        return None if case is None or case.why_refused() else case

    if grid.strength:
        return covering_cases(values, grid.strength, build_runnable, is_avoided)
    rows = (dict(zip(values, row, strict=True)) for row in product(*values.values()))
    return [case for row in rows if (case := build(row)) and not is_avoided(case)]
