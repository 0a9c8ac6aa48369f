"""The record of one run's redirected paths, which all its processes share through a file."""

import fcntl
import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Taken before `python_calls` replaces them, so that the ledger's own file is never redirected.
from posix import open as real_open
from posix import stat as real_stat
from typing import Literal

from . import is_within

Event = Literal["create", "forget", "point", "restore", "move", "touch"]


class Ledger:
    """An append-only file of events. A process reads the new events before it uses a path."""

    def __init__(self, file: str) -> None:
        self.created: set[str] = set()
        """The real paths that the run made, and that are removed after it."""
        self.targets: dict[str, dict[str, str | None]] = {}
        """By folder and name: the real path that stands for that entry, or None if it was removed.
        """
        self.touched: set[str] = set()
        """The user's paths whose times or permissions the run tried to change."""
        self.size = 0
        self._file = file
        self._unlock()
        os.register_at_fork(after_in_child=self._unlock)

    def _unlock(self) -> None:
        self._threads, self._is_held = threading.RLock(), False

    def update(self) -> None:
        """Read what other processes have added."""
        if real_stat(self._file).st_size == self.size:
            return
        with self._threads, self._opened(os.O_RDONLY) as descriptor:
            new = os.pread(descriptor, max(0, os.fstat(descriptor).st_size - self.size), self.size)
            new = new[: new.rfind(b"\n") + 1]
            self.size += len(new)
            for line in new.splitlines():
                self._apply(*json.loads(line))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes from adding events, and read all earlier ones."""
        with self._threads, self._opened(os.O_RDONLY) as descriptor:
            was_held, self._is_held = self._is_held, True  # A signal handler may write a file.
            try:
                if not was_held:
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                self.update()
                yield
            finally:
                self._is_held = was_held
                fcntl.flock(descriptor, fcntl.LOCK_UN)

    def add(self, event: Event, path: str, other: str | None = None) -> None:
        """Record an event. The caller must hold the lock."""
        line = json.dumps([event, path, other]).encode() + b"\n"
        with self._opened(os.O_WRONLY | os.O_APPEND) as descriptor:
            while line:
                line = line[os.write(descriptor, line) :]
        self.update()

    def pointers(self) -> list[tuple[str, str | None]]:
        """Return each redirected path with its target."""
        with self._threads:
            return [
                (f"{folder}/{name}", target)
                for folder, names in self.targets.items()
                for name, target in names.items()
            ]

    @contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        descriptor = real_open(self._file, flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _apply(self, event: Event, path: str, other: str | None) -> None:
        folder, _, name = path.rpartition("/")
        if event == "create":
            self.created.add(path)
        elif event == "forget":
            self.created.discard(path)
        elif event == "touch":
            self.touched.add(path)
        elif event == "point":
            self.targets.setdefault(folder, {})[name] = other
        elif event == "restore":
            del self.targets[folder][name]
        elif other is not None:
            self._move(path, other)

    def _move(self, old: str, new: str) -> None:
        """Move the redirects inside a folder that has been renamed."""
        kept = {f: names for f, names in self.targets.items() if not is_within(f, new)}
        self.targets = {moved(folder, old, new): names for folder, names in kept.items()}


def moved(path: str, old: str, new: str) -> str:
    """Return where a path lies once the folder `old` has been renamed to `new`."""
    return new + path[len(old) :] if is_within(path, old) else path
