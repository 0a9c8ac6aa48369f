"""The bytes of a file that a person saved, as text."""

from pathlib import Path

from .errors import UsageError


def decode(data: bytes, origin: Path) -> str:
    from charset_normalizer import from_bytes

    readings = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=100)
    # Nearly all bytes are valid cp1252, so that it fits is no evidence.
    found = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if found is None:
        raise UsageError(f"{origin} is not text. Save it as UTF-8.")
    return str(found)
