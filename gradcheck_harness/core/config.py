"""Reading config files and flags into grids."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .case import Expectation, Planned, flag_name
from .catalog import all_axes
from .errors import UsageError, error_prefix, suggest
from .failure import CAUSES, plain
from .grid import DEFAULT_GRID, Grid, Values, plan
from .limits import MAX_CONFIG_BYTES
from .text import read_limited
from .values import Kind, choice, whole

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_GRID_KEYS = ("expect", "reason", "raises", "cause", "capability", "coverage", "exclude", "avoid")
_COVERAGE = choice(
    "full",
    "pairwise",
    "three_way",
    aliases={"2": "pairwise", "3": "three_way", "3_way": "three_way"},
)
_STRENGTHS = {"full": None, "pairwise": 2, "three_way": 3}


def load_plan(config: Path | None, overrides: Mapping[str, list[Any]]) -> list[Planned]:
    """Return the cases of a config, or of the default grid, with the overrides in every grid."""
    grids = read_config(config) if config else [DEFAULT_GRID]
    return plan([grid.overridden(overrides) for grid in grids])


def shipped_config(name: str) -> Path:
    """Return the path of a bundled config: inside the package in a wheel, or in configs/."""
    package = Path(__file__).parents[1]
    inside = package / f"{name}.toml"
    return inside if inside.exists() else package.parent / f"configs/{name}.toml"


def read_flags(flags: Mapping[str, object]) -> dict[str, list[Any]]:
    """Parse the values of axis flags into a list of values for each axis."""
    values = {}
    for name, raw in flags.items():
        with error_prefix(f"{flag_name(name)}: "):
            values[name] = all_axes()[name].kind.read_all(raw, Path.cwd())
    return values


def read_axes(table: Mapping[str, object], folder: Path) -> dict[str, list[Any]]:
    """Parse a config table into a list of values for each axis. Paths are relative to `folder`."""
    values = {}
    for name, raw in _known_keys(table, tuple(all_axes())).items():
        in_parts = isinstance(raw, dict) and all_axes()[name].kind.parts
        lists = {f"{name}.{part}": raw[part] for part in raw} if in_parts else {name: raw}
        for key, listed in lists.items():
            with error_prefix(f"{key}: "):
                values[key] = all_axes()[name].kind.read_all(listed, folder)
    return values


def read_config(path: Path) -> list[Grid]:
    """Return the grids of a TOML config file."""
    advice = "Use lists and ranges in place of many grids."
    text = read_limited(path, MAX_CONFIG_BYTES, "config", advice)
    try:
        # Floats stay text, or the release 2.10 would be read as 2.1.
        document = tomllib.loads(text, parse_float=str)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes and lists need "
            'brackets, as in dtype = "bf16" and layers = [1, 2].'
        ) from None
    for key in document:
        if key.lower() != "grid":
            fix = (
                "Put it under a [[grid]] line."
                if _normalized_key(key) in all_axes()
                else suggest(key, ["grid"])
            )
            raise UsageError(f"{path}: unknown top-level key {key!r}. {fix}")
    tables = [t for v in document.values() for t in (v if isinstance(v, list) else [v])]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"{path} has no grid, so it is empty. Add a [[grid]] table.")
    return [
        read_grid(table, path.parent, f"{path}, grid {number}")
        for number, table in enumerate(tables, 1)
    ]


def read_grid(table: Mapping[str, object], folder: Path, origin: str) -> Grid:
    """Parse one `[[grid]]` table. `origin` says where it stands, for error messages."""
    with error_prefix(f"{origin}: "):
        keys = _known_keys(table, (*all_axes(), *_GRID_KEYS))
        expected = _expectation(keys, folder)
        coverage = _one_of(_COVERAGE, "coverage", keys.pop("coverage", "full"), folder)
        exclude, avoid = (_patterns(key, keys.pop(key, []), folder) for key in ("exclude", "avoid"))
        return Grid(
            read_axes(keys, folder), origin, expected, _STRENGTHS[coverage], exclude, avoid=avoid
        )


def _patterns(key: str, given: object, folder: Path) -> list[Values]:
    patterns: list[Any] = given if isinstance(given, list) else [given]
    if not all(isinstance(pattern, dict) and pattern for pattern in patterns):
        raise UsageError(f"{key}: give tables such as [{{ dropout = 0.1, recompute = true }}].")
    return [read_axes(pattern, folder) for pattern in patterns]


def _expectation(keys: dict[str, Any], folder: Path) -> Expectation | None:
    expect = _one_of(choice("pass", "fail"), "expect", keys.pop("expect", "pass"), folder)
    reason, raises = str(keys.pop("reason", "")).strip(), str(keys.pop("raises", "")).strip()
    if expect == "fail" and not reason:
        raise UsageError(
            'expect = "fail" needs a reason. Add reason = "what is known to be wrong".'
        )
    causes = _listed(Kind(_cause), "cause", keys, folder)
    capabilities = _listed(whole(1, 99), "capability", keys, folder)
    for key, given in ("raises", raises), ("cause", causes), ("capability", capabilities):
        if given and expect != "fail":
            raise UsageError(f'{key} needs expect = "fail". Add that, or remove {key}.')
    return Expectation(reason, raises, causes, capabilities) if expect == "fail" else None


def _listed(kind: Kind, key: str, keys: dict[str, Any], folder: Path) -> tuple[Any, ...]:
    with error_prefix(f"{key}: "):
        return tuple(kind.read_all(keys.pop(key), folder)) if key in keys else ()


def _cause(text: str, _: Path) -> str:
    if plain(text) not in map(plain, CAUSES) and not re.fullmatch(r"(?i)graphed \w+", text):
        raise UsageError(f"unknown value {text!r}. {suggest(text, CAUSES)}")
    return text


def _one_of(kind: Kind, key: str, raw: object, folder: Path) -> str:
    with error_prefix(f"{key}: "):
        return str(kind.read(str(raw).strip(), folder))


def _normalized_key(key: str) -> str:
    return re.sub(r"[- ]", "_", key.strip().lstrip("-").lower())


def _known_keys(table: Mapping[str, object], valid: tuple[str, ...]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, raw in table.items():
        name = _normalized_key(key)
        if name not in valid:
            raise UsageError(f"unknown key {key!r}. {suggest(name, valid)}")
        if name in keys:
            raise UsageError(f"{name} is given twice, in two spellings. Remove one.")
        keys[name] = raw
    return keys
