"""The releases of Megatron that can be checked. This module imports neither torch nor Megatron."""

import re
from importlib.util import find_spec

from ...core.errors import UsageError
from .jobs.names import IMPL
from .jobs.options import Table

OLDEST_WHEEL, NEWEST_WHEEL = (0, 17), (0, 21)
"""The series that our own training script supports. Older wheels have no training loop."""
_OUR_LIMIT = "That is a limit of gradcheck-harness, and no fault of your job."


def series_of(version: str) -> tuple[int, ...]:
    """Return the first two numbers of a version, such as (0, 18) for 0.18.2."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def is_installed() -> bool:
    """Return whether Python finds a Megatron without `--entry`."""
    return find_spec("megatron") is not None


def require_supported(version: str) -> None:
    """Raise an error unless our own training script can run on this version of Megatron."""
    if not OLDEST_WHEEL <= series_of(version) <= NEWEST_WHEEL:
        supported = "{}.{} to {}.{}".format(*OLDEST_WHEEL, *NEWEST_WHEEL)
        raise UsageError(
            f"Python finds megatron-core {version}, and the built-in training script supports "
            f"only {supported}. {_OUR_LIMIT} Give the pretrain_gpt.py of your checkout as --entry, "
            "which works from 0.15 on."
        )


def why_too_old(table: Table) -> str | None:
    """Return the message for a Megatron from before 0.15, whose flags for graphs differ."""
    if IMPL in table.options:
        return None
    return (
        f"The parser of {table.release} has no {IMPL}, and only Megatron 0.15 and later, which "
        f"have it, are supported. {_OUR_LIMIT} Shrink the job yourself, and check it with "
        "`gradcheck run`."
    )
