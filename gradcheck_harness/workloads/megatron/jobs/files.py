"""Reads the text of a launch file or a log."""

from pathlib import Path

from ....core.limits import MAX_CONFIG_BYTES
from ....core.text import read_limited

SCRIPT_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".sub")


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    """Return the text of a launch file, or refuse one of over `limit` bytes."""
    advice = "If it is a log, give only its start, for example from `head -n 5000`."
    return read_limited(path, limit, "launch file", advice)
