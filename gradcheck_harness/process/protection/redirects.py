"""Where a run's reads and writes go, so that it sees its own changes and the user sees none.

A file that existed before the run is never touched. A write goes to a copy, and a removal or a
renaming is only noted in the ledger. A new file is really created, so that every program finds it,
and is removed after the run.
"""

import errno
import io
import os
import posix
import shutil
import stat
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import NamedTuple, NoReturn

from . import is_special, is_within
from .ledger import Ledger, moved

LEDGER = "redirects.jsonl"
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_MOST_LINKS = 40
_real = SimpleNamespace(**vars(posix), FileIO=io.FileIO)
"""The functions as they are before `python_calls` replaces them."""


class Spot(NamedTuple):
    """A path as the run knows it, without links, and the real path that stands for it."""

    path: str
    real: str | None
    """The real path, or None if the run has removed the file."""
    mode: int = 0
    """The file's `st_mode`, or 0 if it does not exist."""


class Redirects:
    """Maps the paths that a run uses to real paths.

    All paths are absolute. Each method raises the `OSError` that its system call would.
    """

    def __init__(self, folder: str, shared: Sequence[str]) -> None:
        """`folder` is the run's private folder, for copies. Writes to `shared` folders are real."""
        self.ledger = Ledger(f"{folder}/{LEDGER}")
        self.folder, self._shared = folder, (folder, *shared)

    def known_as(self, real: str) -> str:
        """Return the run's path for a real folder, such as its working directory."""
        self.ledger.update()
        if self.ledger.targets:
            for path, target in self.ledger.pointers():
                if target and is_within(real, target):
                    return moved(real, target, path)
        return real

    def is_writable(self, real: str) -> bool:
        """Return whether a real path is the run's to change."""
        return real in self.ledger.created or self._is_shared(real)

    def for_reading(self, path: str, follow: bool) -> str:
        """Return the real path to read."""
        self.ledger.update()
        return self._real_path(self.locate(path, follow))

    def entries(self, path: str) -> list[str]:
        """Return the names in a folder."""
        self.ledger.update()
        real = self._real_path(spot := self.locate(path))
        found = dict.fromkeys(_real.listdir(real), real)
        redirected = self.ledger.targets.get(spot.path.rstrip("/"), {})
        return [name for name, target in (found | redirected).items() if target]

    def for_opening(self, path: str, flags: int) -> str:
        """Return the real path to open with flags that write, copying the user's file if needed."""
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not is_exclusive and not flags & os.O_NOFOLLOW
        with self.ledger.locked():
            spot = self.locate(path, follow)
            if not spot.mode and flags & os.O_CREAT:
                return self._place_for(spot)
            real = self._real_path(self._existing(spot))
            writes = flags & WRITING & ~os.O_CREAT and not is_exclusive
            if not writes or not stat.S_ISREG(spot.mode) or self.is_writable(real):
                return real
            if not _real.access(real, os.W_OK):
                _fail(errno.EACCES, path)
            copy = self._new_copy(spot)
            _copy_file(real, copy, spot.mode, with_content=not flags & os.O_TRUNC)
            self.ledger.add("point", spot.path, copy)
            return copy

    def for_creating(self, path: str, is_folder: bool) -> str | None:
        """Return the real path at which to make a folder or a link, or None if it now exists."""
        with self.ledger.locked():
            spot = self.locate(path, follow=False)
            if spot.mode:
                _fail(errno.EEXIST, path)
            if is_folder and spot.real is None and self._was_emptied(spot.path):
                self.ledger.add("restore", spot.path)
                return None
            return self._place_for(spot)

    def for_attributes(self, path: str, follow: bool) -> str | None:
        """Return the real path whose times or permissions to set, or None if it is the user's."""
        with self.ledger.locked():
            real = self._real_path(spot := self._existing(self.locate(path, follow)))
            if self.is_writable(real):
                return real
            if not stat.S_ISDIR(spot.mode):
                self.ledger.add("touch", spot.path)
            return None

    def remove(self, path: str, is_folder: bool) -> None:
        """Remove a file, or an empty folder."""
        with self.ledger.locked():
            spot = self._existing(self.locate(path, follow=False))
            self._require_removable(spot, is_folder)
            self._remove(spot)

    def rename(self, old: str, new: str, may_replace: bool = True) -> None:
        """Rename a file or a folder. For one of the user's, only the ledger changes."""
        with self.ledger.locked():
            source = self._existing(self.locate(old, follow=False))
            destination, is_folder = self.locate(new, follow=False), stat.S_ISDIR(source.mode)
            if destination.mode and not may_replace:
                _fail(errno.EEXIST, new)
            if source.path == destination.path:
                return
            if is_within(destination.path, source.path):
                _fail(errno.EINVAL, new)
            if destination.mode:
                self._require_removable(destination, is_folder)
            self._require_parent(destination)
            is_free = destination.real == destination.path and not destination.mode
            if self._is_plainly_ours(source) and (is_free or self._is_plainly_ours(destination)):
                self._really_rename(source.path, destination.path, is_folder)
            else:
                replaced = destination.real if destination.mode else None
                self.ledger.add("point", destination.path, source.real)
                self.ledger.add("point", source.path, None)
                if replaced and replaced != source.real:
                    self._discard(replaced, is_folder)
            if is_folder:
                self.ledger.add("move", source.path, destination.path)

    def link(self, old: str, new: str, follow: bool) -> None:
        """Make a hard link.

        A link to a user's file is only a redirect, or writes would reach the file.
        """
        with self.ledger.locked():
            source = self._existing(self.locate(old, follow))
            destination, real = self.locate(new, follow=False), self._real_path(source)
            if destination.mode:
                _fail(errno.EEXIST, new)
            self._require_parent(destination)
            if not self.is_writable(real):
                self.ledger.add("point", destination.path, real)
            elif (place := self._place_for(destination)) == destination.path:
                _real.link(real, place, src_dir_fd=0, follow_symlinks=follow)  # It is `linkat`.
            else:
                _copy_file(real, place, source.mode, with_content=True)

    def locate(self, path: str, follow: bool = True) -> Spot:
        """Resolve a path one name at a time, as the kernel would if the run's changes were real."""
        waiting, links = path.split("/")[::-1], 0
        trail = [Spot("", "", stat.S_IFDIR)]
        while waiting:
            if (name := waiting.pop()) in ("", "."):
                continue
            if not stat.S_ISDIR((folder := trail[-1]).mode):
                _fail(errno.ENOTDIR if folder.mode else errno.ENOENT, path)
            if name == "..":
                trail = trail[:-1] or trail
                continue
            own = f"{folder.path}/{name}"
            if own != "/dev" and is_special(own):
                whole = "/".join([own, *waiting[::-1]])
                return Spot(whole, whole, stat.S_IFCHR)
            real = self.ledger.targets.get(folder.path, {}).get(name, f"{folder.real}/{name}")
            mode = _mode_of(real)
            if real and stat.S_ISLNK(mode) and (follow or waiting):
                if (links := links + 1) > _MOST_LINKS:
                    _fail(errno.ELOOP, path)
                target = _real.readlink(real)
                trail = trail[:1] if target.startswith("/") else trail
                waiting += target.split("/")[::-1]
            else:
                trail.append(Spot(own, real, mode))
        return trail[-1] if trail[1:] else Spot("/", "/", stat.S_IFDIR)

    def _is_shared(self, real: str) -> bool:
        return is_special(real) or any(is_within(real, folder) for folder in self._shared)

    def _is_plainly_ours(self, spot: Spot) -> bool:
        return spot.real == spot.path and self.is_writable(spot.path)

    def _existing(self, spot: Spot) -> Spot:
        return spot if spot.mode else _fail(errno.ENOENT, spot.path)

    def _real_path(self, spot: Spot) -> str:
        return spot.real or _fail(errno.ENOENT, spot.path)

    def _require_parent(self, spot: Spot) -> None:
        self._existing(self.locate(spot.path.rpartition("/")[0]))

    def _require_removable(self, spot: Spot, is_folder: bool) -> None:
        if stat.S_ISDIR(spot.mode) != is_folder:
            _fail(errno.ENOTDIR if is_folder else errno.EISDIR, spot.path)
        if is_folder and self.entries(spot.path):
            _fail(errno.ENOTEMPTY, spot.path)

    def _was_emptied(self, path: str) -> bool:
        """Return whether the path is a real folder, all of whose entries the run has removed."""
        parent, removed = self.locate(path.rpartition("/")[0]), self.ledger.targets.get(path, {})
        is_there = parent.real == parent.path and stat.S_ISDIR(_mode_of(path))
        return is_there and all(name in removed for name in _real.listdir(path))

    def _place_for(self, spot: Spot) -> str:
        """Return the real path for something new."""
        if spot.real == spot.path:
            if not self._is_shared(spot.path):
                self.ledger.add("create", spot.path)
            return spot.path
        self.ledger.add("point", spot.path, copy := self._new_copy(spot))
        return copy

    def _new_copy(self, spot: Spot) -> str:
        """Return an unused path with the same file name, since torch.save stores that name."""
        with suppress(FileExistsError):  # An earlier copy failed before it was recorded.
            _real.mkdir(f"{self.folder}/copy-{self.ledger.size}")
        return f"{self.folder}/copy-{self.ledger.size}/{spot.path.rpartition('/')[2]}"

    def _remove(self, spot: Spot) -> None:
        is_gone = self._discard(self._real_path(spot), stat.S_ISDIR(spot.mode))
        if not is_gone or spot.real != spot.path:
            self.ledger.add("point", spot.path, None)

    def _discard(self, real: str, is_folder: bool) -> bool:
        """Really remove what is the run's own, and return whether that was done."""
        if not self.is_writable(real) or (is_folder and _real.listdir(real)):
            return False
        (_real.rmdir if is_folder else _real.unlink)(real)
        if real in self.ledger.created:
            self.ledger.add("forget", real)
        return True

    def _really_rename(self, old: str, new: str, is_folder: bool) -> None:
        inside = [p for p in self.ledger.created if is_within(p, old)] if is_folder else []
        for path in () if self._is_shared(new) else {old, *inside}:
            self.ledger.add("create", moved(path, old, new))
        _real.rename(old, new)
        for path in {old, *inside} & self.ledger.created:
            self.ledger.add("forget", path)
        for path, target in self.ledger.pointers() if is_folder else ():
            if target and is_within(target, old):
                self.ledger.add("point", path, moved(target, old, new))


def _mode_of(real: str | None) -> int:
    try:
        return int(_real.lstat(real).st_mode) if real else 0
    except FileNotFoundError:
        return 0


def _copy_file(source: str, copy: str, mode: int, with_content: bool) -> None:
    with io.BufferedWriter(_real.FileIO(copy, "w")) as new:
        if with_content:
            with _real.FileIO(source) as old:
                shutil.copyfileobj(old, new)
    _real.chmod(copy, stat.S_IMODE(mode) | stat.S_IWUSR)


def _fail(number: int, path: str) -> NoReturn:
    raise OSError(number, os.strerror(number), path)
