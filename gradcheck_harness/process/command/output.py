"""A run's output, which is caught in an unnamed file and stored only after it is redacted."""

import os
import tempfile
from pathlib import Path

from ...core.redaction import redact

_TAIL_BYTES = 4000
_CHUNK_BYTES = 1 << 20


class Output:
    """The standard output and error of one run."""

    def __init__(self) -> None:
        self._raw = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by `close`
        self._log: Path | None = None
        self._stored = 0

    def keep_in(self, log: Path) -> None:
        """Choose the file in which all of the output is stored."""
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
        self._log = log

    def fileno(self) -> int:
        """Return the descriptor to which the run's processes write."""
        return self._raw.fileno()

    def store(self, to_the_end: bool = False) -> None:
        """Add the new lines to the log.

        An unfinished line waits, since it may hold half a secret.
        """
        if self._size() < self._stored:  # The script has opened /dev/stdout anew.
            self._stored = 0
        while self._log and (new := os.pread(self.fileno(), _CHUNK_BYTES, self._stored)):
            whole_lines = new[: max(new.rfind(b"\n"), new.rfind(b"\r")) + 1]
            if not (new := whole_lines or (new if to_the_end or len(new) == _CHUNK_BYTES else b"")):
                return
            text = redact(new.decode(errors="surrogateescape"))
            with self._log.open("ab") as log:
                log.write(text.encode(errors="surrogateescape"))
            self._stored += len(new)

    def tail(self) -> str:
        """Return the last whole lines."""
        start = max(0, self._size() - _TAIL_BYTES)
        text = os.pread(self.fileno(), _TAIL_BYTES, start).decode(errors="replace")
        text = text.partition("\nExtension modules:")[0]
        return redact(text.partition("\n")[2] if start else text)

    def close(self) -> None:
        """Store the rest of the output, and discard the unredacted file."""
        with self._raw:
            self.store(to_the_end=True)

    def _size(self) -> int:
        return os.fstat(self.fileno()).st_size
