"""The bytes of a file that a person saved, as text."""

import re
from pathlib import Path

from .errors import UsageError


def read_limited(path: Path, limit: int, noun: str, advice: str) -> str:
    """`advice` is for a file of more than `limit` bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read the {noun} {path}: {error.strerror}. Check the path."
        ) from None
    if len(data) > limit:
        raise UsageError(f"{path} is over the limit of {limit:,} bytes for a {noun}. {advice}")
    return re.sub(r"\r\n?", "\n", decode(data, path))


def decode(data: bytes, origin: Path) -> str:
    from charset_normalizer import from_bytes

    readings = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100)
    # Nearly all bytes are valid cp1252, so that it fits is no evidence.
    found = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if found is None:
        raise UsageError(f"{origin} is not text. Save it as UTF-8.")
    return str(found)
