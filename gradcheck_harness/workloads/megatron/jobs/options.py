"""The table of Megatron's flags: that of the user's own parser, or else a stored one.

scripts/megatron_options.py generates the stored table.
"""

import argparse
import enum
import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

TABLE = Path(__file__).with_name("options.json")


class Option(NamedTuple):
    """What Megatron's argument parser declares about one flag."""

    group: str
    """The section of `--help` that lists the flag."""
    setting: str
    """The name under which a log shows the flag's value."""
    takes: bool | str
    """For a switch, the value that it sets. Otherwise argparse's `nargs`: a count, `+` or `*`."""
    default: Any
    choices: list[str] | None = None

    @property
    def is_switch(self) -> bool:
        """Whether the flag takes no value."""
        return isinstance(self.takes, bool)

    @property
    def is_list(self) -> bool:
        """Whether the flag takes any number of values."""
        return self.takes in ("+", "*")


class Table(NamedTuple):
    """The flags of one Megatron."""

    release: str
    """What messages call that Megatron, such as `megatron-core 0.21.0`."""
    options: dict[str, Option]

    @classmethod
    def from_groups(cls, release: str, groups: dict[str, Any]) -> "Table":
        """Return the table for the data that `groups_of` returns."""
        rows = ((flag, group, row) for group, own in groups.items() for flag, row in own.items())
        return cls(release, {flag: Option(group, *row) for flag, group, row in rows})


_LOADED = ContextVar[Table | None]("table", default=None)


@cache
def _stored() -> tuple[Table, set[str]]:
    data = json.loads(TABLE.read_bytes())
    table = Table.from_groups(f"megatron-core {data['version']}", data["groups"])
    return table, set(data["derived"])


@contextmanager
def using(table: Table | None) -> Iterator[None]:
    """Read and fit jobs by this table inside the block. None stands for the stored table."""
    earlier = _LOADED.set(table)
    try:
        yield
    finally:
        _LOADED.reset(earlier)


def is_users_table() -> bool:
    """Return whether the table comes from the user's own Megatron."""
    return _LOADED.get() is not None


def options() -> dict[str, Option]:
    """Return Megatron's options, keyed by flag."""
    return (_LOADED.get() or _stored()[0]).options


def usual_section(flag: str) -> str | None:
    """Return the section of `--help` that a flag has in the stored table, if it is there.

    Other releases file some flags elsewhere. For example, 0.15 lists --qk-layernorm under vision.
    """
    option = _stored()[0].options.get(flag)
    return option.group if option else None


def release() -> str:
    """Return the name and version of the Megatron that the table describes."""
    return (_LOADED.get() or _stored()[0]).release


def derived_settings() -> set[str]:
    """Return the settings in a log that have no flag, because Megatron computes them."""
    return _stored()[1]


def groups_of(parser: argparse.ArgumentParser) -> dict[str, Any]:
    """Return a parser's flags as plain data, by their sections of `--help`."""
    # If several flags share a setting, argparse takes the default of the first.
    defaults = {action.dest: action.default for action in reversed(parser._actions)}
    groups: dict[str, Any] = {}
    for group in parser._action_groups:
        for action in (action for action in group._group_actions if action.dest != "help"):
            default = _plain(defaults[action.dest])
            choices = [[str(_plain(choice)) for choice in action.choices]] if action.choices else []
            for flag in action.option_strings:
                row = [action.dest, _takes(action, flag), default, *choices]
                groups.setdefault(str(group.title), {})[flag] = row
    return groups


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, enum.Enum):
        return value.name
    return value if isinstance(value, int | float | str | None) else str(value)


def _takes(action: argparse.Action, flag: str) -> bool | str:
    """Return the value that a switch stores, or else the flag's `nargs` as text."""
    if isinstance(action, argparse.BooleanOptionalAction):
        return not flag.startswith("--no-")
    if action.nargs == 0:
        return action.const is not False
    return "*" if action.nargs in ("?", argparse.REMAINDER) else str(action.nargs or 1)
