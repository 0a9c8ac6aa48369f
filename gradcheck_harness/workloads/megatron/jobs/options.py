"""The table of Megatron's flags. scripts/megatron_options.py generates the table."""

import json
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

    @property
    def is_switch(self) -> bool:
        """Whether the flag takes no value."""
        return isinstance(self.takes, bool)

    @property
    def is_list(self) -> bool:
        """Whether the flag takes any number of values."""
        return self.takes in ("+", "*")


@cache
def _table() -> Any:
    return json.loads(TABLE.read_bytes())


@cache
def options() -> dict[str, Option]:
    """Return Megatron's options, keyed by flag."""
    groups = _table()["groups"].items()
    return {flag: Option(group, *row) for group, rows in groups for flag, row in rows.items()}


def release() -> str:
    """Return the name and version of the Megatron release that the table describes."""
    return f"megatron-core {_table()['version']}"


def derived_settings() -> set[str]:
    """Return the settings in a log that have no flag, because Megatron computes them."""
    return set(_table()["derived"])
