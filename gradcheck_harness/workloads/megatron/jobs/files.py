"""The text of a launch file, as its author saw it."""

from pathlib import Path

from ....core.limits import MAX_CONFIG_BYTES
from ....core.text import read_limited


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    advice = "Of a log, give only the start, as with `head -n 5000`."
    return read_limited(path, limit, "launch file", advice).replace("\u00a0", " ")
