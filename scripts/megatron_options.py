"""Write the table of Megatron's flags, from the parser of the installed megatron-core.

`gradcheck megatron --plan` reads the table on a machine without Megatron. Run this script with the
newest version of megatron-core that the `megatron` extra allows.
"""

import argparse
import json
import sys
from importlib import metadata
from typing import Any

from gradcheck_harness.workloads.megatron.jobs.options import TABLE, groups_of

_SMALLEST_JOB = (
    "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --seq-length 8 "
    "--max-position-embeddings 8 --micro-batch-size 1"
)


def table() -> dict[str, Any]:
    """Return Megatron's version, its flags by group, and the settings that it derives itself."""
    from megatron.training import arguments

    parser = arguments.add_megatron_arguments(argparse.ArgumentParser(add_help=False))
    defaults = vars(parser.parse_args([]))
    groups = groups_of(parser)
    sys.argv[1:] = _SMALLEST_JOB.split()
    derived = sorted(vars(arguments.validate_args(arguments.parse_args())).keys() - defaults)
    return {"version": metadata.version("megatron-core"), "derived": derived, "groups": groups}


if __name__ == "__main__":
    text = json.dumps(table(), separators=(",", ":"))
    TABLE.write_text(text.replace('],"', '],\n"').replace('},"', '},\n"') + "\n")
