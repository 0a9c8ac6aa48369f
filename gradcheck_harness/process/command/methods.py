"""Finding which way of protecting files works on this machine, by trying each on a file."""

import os
import tempfile
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import NoReturn

from ..protection import Method
from ..protection.shield import Shield
from .guardian import Guardian

_SECONDS_TO_TRY = 20


def best_method() -> Method:
    """Return the strongest method of file protection that works on this machine."""
    return "overlay" if works("overlay") else "redirect" if works("redirect") else "python"


@cache
def works(method: Method) -> bool:
    """Return whether a protected process can overwrite a file while the real file stays intact."""

    def overwrite() -> NoReturn:
        Path(file.name).write_bytes(b"after")
        os._exit(0)

    with tempfile.NamedTemporaryFile() as file, Path(os.devnull).open("wb") as nowhere:
        Path(file.name).write_bytes(b"before")
        shield = Shield(method, Path(tempfile.mkdtemp(prefix="gradcheck-")).resolve(), [])
        with closing(Guardian(overwrite, nowhere.fileno(), shield)) as guardian:
            succeeded = guardian.channel.poll(_SECONDS_TO_TRY) and guardian.channel.recv() == 0
        return succeeded and Path(file.name).read_bytes() == b"before"
