"""The time and disk space that file protection adds to a run, beside 100 GB of checkpoints.

The checkpoints are sparse files, so they take no disk space. To show that none is copied, the
benchmark reports the bytes that the run adds to the temporary folder.
"""

import os
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NoReturn

from gradcheck_harness.process.command.guardian import Guardian
from gradcheck_harness.process.command.methods import works
from gradcheck_harness.process.protection import Method
from gradcheck_harness.process.protection.shield import Shield

_CHECKPOINTS, _CHECKPOINT_BYTES, _OTHER_FILES = 100, 10**9, 20_000
_METHODS: tuple[Method, ...] = ("overlay", "redirect")


def fill(folder: Path) -> None:
    """Make the checkpoints, and the many small files of a data set."""
    for number in range(_CHECKPOINTS):
        with (folder / f"{number}.pt").open("wb") as file:
            file.truncate(_CHECKPOINT_BYTES)
    (folder / "data").mkdir()
    for number in range(_OTHER_FILES):
        (folder / f"data/{number}").touch()


def save_and_prune(folder: Path) -> NoReturn:
    """Do what a script does at a checkpoint: overwrite one, replace one, and delete some."""
    (folder / "0.pt").write_bytes(b"new")
    (folder / "1.tmp").write_bytes(b"new")
    (folder / "1.tmp").replace(folder / "1.pt")
    for number in range(2, 12):
        (folder / f"{number}.pt").unlink()
    os._exit(0)


def measure(method: Method, folder: Path) -> str:
    """Time one run, from finding that the method works to the removal of all traces."""
    started = time.perf_counter()
    if not works(method):
        return "not offered by this machine"
    private = Path(tempfile.mkdtemp(prefix="gradcheck-")).resolve()
    guardian = Guardian(partial(save_and_prune, folder), 2, Shield(method, private, []))
    with closing(guardian):
        if guardian.channel.recv():
            raise RuntimeError("the run failed")
        added = sum(path.lstat().st_size for path in private.rglob("*") if path.is_file())
    seconds = time.perf_counter() - started
    kept = sum(path.stat().st_size for path in folder.glob("*.pt"))
    if kept != _CHECKPOINTS * _CHECKPOINT_BYTES:
        raise RuntimeError("a checkpoint has changed")
    return f"{seconds:.2f} s, {added:,} bytes stored, {len(guardian.writes)} writes held back"


def main() -> None:
    """Print the cost of each method of protection."""
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder))
        for method in _METHODS:
            print(f"{method}: {measure(method, Path(folder))}")


if __name__ == "__main__":
    main()
