"""Write the table of Megatron's flags, from the parser of the installed megatron-core.

`gradcheck megatron --plan` reads the table, and so works without Megatron. Run this script with the
version of megatron-core that the `megatron` extra installs.
"""

import argparse
import enum
import json
import sys
from importlib import metadata
from typing import Any

from gradcheck_harness.workloads.megatron.jobs.options import TABLE

_SMALLEST_JOB = (
    "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 8 "
    "--max-position-embeddings 8 --micro-batch-size 1"
)


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, enum.Enum):
        return value.name
    return value if isinstance(value, int | float | str | None) else str(value)


def _takes(action: argparse.Action, flag: str) -> object:
    """Return the value that a switch stores, or else the flag's `nargs` as text."""
    if isinstance(action, argparse.BooleanOptionalAction):
        return not flag.startswith("--no-")
    return action.const if action.nargs == 0 else str(action.nargs or 1)


def table() -> dict[str, Any]:
    """Return Megatron's version, its flags by group, and the settings that it derives itself."""
    from megatron.training import arguments

    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(add_help=False))
    defaults = vars(parser.parse_args([]))
    groups = {
        group.title: {
            flag: [action.dest, _takes(action, flag), _plain(defaults.get(action.dest))]
            for action in group._group_actions
            for flag in action.option_strings
        }
        for group in parser._action_groups
        if group._group_actions
    }
    sys.argv[1:] = _SMALLEST_JOB.split()
    derived = sorted(vars(arguments.validate_args(arguments.parse_args())).keys() - defaults)
    return {"version": metadata.version("megatron-core"), "derived": derived, "groups": groups}


if __name__ == "__main__":
    text = json.dumps(table(), separators=(",", ":"))
    TABLE.write_text(text.replace('],"', '],\n"').replace('},"', '},\n"') + "\n")
