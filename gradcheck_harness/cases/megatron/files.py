"""The text of a launch file, as its author saw it."""

from pathlib import Path

from ...text import read_limited
from ..limits import MAX_CONFIG_BYTES


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    advice = "Of a log, give only the start, as with `head -n 5000`."
    return read_limited(path, limit, "launch file", advice).replace("\u00a0", " ")
