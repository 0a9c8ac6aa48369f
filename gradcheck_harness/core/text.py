"""Reads the text files that users save, on any operating system."""

import re
from pathlib import Path

from .errors import UsageError


def read_limited(path: Path, limit: int, noun: str, advice: str) -> str:
    """Return a file's text with Unix line endings, or refuse a file of over `limit` bytes.

    No-break spaces, which come with text pasted from a web page, become plain spaces. In error
    messages, `noun` names the kind of file and `advice` says how to make it smaller.
    """
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(
            f"cannot read the {noun} {path}: {error.strerror}. Check the path."
        ) from None
    if len(data) > limit:
        raise UsageError(f"{path} is over the limit of {limit:,} bytes for a {noun}. {advice}")
    return decode(data, path).replace("\u00a0", " ")


def decode(data: bytes, origin: Path) -> str:
    """Return the UTF-8, UTF-16 or Windows-1252 text of the file `origin`, with Unix newlines."""
    from charset_normalizer import from_bytes

    # A sample of one character turns off the library's statistics, which can prefer Windows-1252
    # for valid UTF-8. Each encoding is still checked against all of the bytes.
    encodings = ["utf_8", "utf_16", "cp1252"]
    found = from_bytes(data, steps=1, chunk_size=1, threshold=100, cp_isolation=encodings).best()
    if found is None:
        raise UsageError(f"{origin} is not text. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", str(found))
