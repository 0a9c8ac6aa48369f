"""What Megatron's parser knows of each flag. scripts/megatron_options.py writes the table."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

TABLE = Path(__file__).with_name("options.json")


class Option(NamedTuple):
    group: str
    setting: str
    """The name under which a log shows it."""
    takes: bool | str
    """For a switch, the value that it sets. Else the count of its words, or `+` or `*`."""
    default: Any

    @property
    def is_switch(self) -> bool:
        return isinstance(self.takes, bool)

    @property
    def is_list(self) -> bool:
        return self.takes in ("+", "*")


@cache
def _table() -> dict[str, Any]:
    table: dict[str, Any] = json.loads(TABLE.read_bytes())
    return table


@cache
def options() -> dict[str, Option]:
    groups = _table()["groups"].items()
    return {flag: Option(group, *row) for group, rows in groups for flag, row in rows.items()}


def release() -> str:
    return f"megatron-core {_table()['version']}"


def derived_settings() -> list[str]:
    """Return the names in a log that Megatron works out itself, and that have no flag."""
    names: list[str] = _table()["derived"]
    return names
