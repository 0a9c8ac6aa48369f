"""The rank that a launcher has given this process. Imports no torch."""

import os

# The rank variables of torchrun, Open MPI, other MPIs, Lightning and Slurm.
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "LOCAL_RANK", "SLURM_PROCID")


def number_in(variable: str) -> int:
    """Return the whole number that an environment variable holds, or else 0."""
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def launched_rank() -> int:
    """Return the rank that a launcher has given this process.

    The first variable that is not 0 counts, since an outer launcher may set its own to 0 for all.
    """
    return next(filter(None, map(number_in, _RANKS)), 0)
