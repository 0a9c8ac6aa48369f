"""Python's file functions, patched to follow a run's redirects.

Reads always follow them, so that a script finds what it wrote. Writes follow them here only if no
supervisor does that for the whole process.
"""

import builtins
import io
import os
import posix
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, update_wrapper
from types import ModuleType, SimpleNamespace
from typing import Any

from .redirects import WRITING, Redirects

_real = SimpleNamespace(**vars(posix), open_file=io.open, FileIO=io.FileIO)
_READERS = ("stat", "access", "chdir", "statvfs", "getxattr", "listxattr")
_LINK_READERS = ("lstat", "readlink")
_ATTRIBUTE_SETTERS = ("chmod", "chown", "utime", "setxattr", "removexattr", "fchmod", "fchown")
_CAPABILITIES = (
    *(os.supports_dir_fd, os.supports_fd),
    *(os.supports_follow_symlinks, os.supports_effective_ids),
)


def patch_python(redirects: Redirects, is_supervised: bool) -> None:
    """Replace the functions in every module that holds them, for the rest of the process."""
    calls = _Calls(redirects, is_supervised)
    handlers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_READERS, calls.read),
        **dict.fromkeys(_LINK_READERS, calls.read_link),
        "open": calls.open,
        "open_file": calls.open_file,
        "listdir": calls.listdir,
        "scandir": calls.scandir,
    }
    writers: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(_ATTRIBUTE_SETTERS, calls.set_attributes),
        **dict.fromkeys(("remove", "unlink", "rmdir"), calls.remove),
        **dict.fromkeys(("rename", "replace"), calls.rename),
        **dict.fromkeys(("mkdir", "mkfifo", "mknod"), calls.create),
        "lchown": partial(calls.set_attributes, is_on_link=True),
        "symlink": calls.symlink,
        "link": calls.link,
        "truncate": calls.truncate,
    }
    handlers |= dict.fromkeys(writers, _retrying) if is_supervised else writers
    replacements = {}
    for name, handler in handlers.items():
        real = getattr(_real, name)
        replacements[id(real)] = patched = _Patched(real, handler)
        for capable in _CAPABILITIES:
            capable.update([patched] if real in capable else [])
    for namespace in _namespaces():
        for name, value in list(vars(namespace).items()):
            if id(value) in replacements:
                setattr(namespace, name, replacements[id(value)])
    vars(io)["FileIO"] = _redirected_file_class(calls)


def _namespaces() -> Iterator[Any]:
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and not name.startswith(f"{__package__}."):
            yield module
    yield builtins
    if accessor := getattr(sys.modules.get("pathlib"), "_NormalAccessor", None):  # Python 3.10
        yield accessor


class _Patched:
    """Replaces a built-in function. Like a built-in, it does not become a method inside a class."""

    def __init__(self, real: Callable[..., Any], handler: Callable[..., Any]) -> None:
        update_wrapper(self, real)
        self._real, self._handler = real, handler

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._handler(self._real, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._real.__name__


def _retrying(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Retry a call that a signal interrupts as it waits for the supervisor.

    No script expects that.
    """
    while True:
        with suppress(InterruptedError):
            return real(*args, **kwargs)


class _Calls:
    """The patched functions. Each takes the real function, and then that function's arguments."""

    def __init__(self, redirects: Redirects, is_supervised: bool) -> None:
        self._redirects, self._is_supervised = redirects, is_supervised

    def _absolute(self, path: Any, dir_fd: int | None = None) -> str:
        if isinstance(path, int):
            return self._redirects.known_as(_real.readlink(f"/proc/self/fd/{path}"))
        if not (text := os.fsdecode(path)):
            raise FileNotFoundError(2, os.strerror(2), text)
        if text.startswith("/"):
            return text
        folder = _real.getcwd() if dir_fd is None else _real.readlink(f"/proc/self/fd/{dir_fd}")
        return f"{self._redirects.known_as(folder)}/{text}"

    def _is_idle(self) -> bool:
        """Return whether nothing has been redirected yet, so that reads need no detour."""
        self._redirects.ledger.update()
        return not self._redirects.ledger.targets

    def _to_read(self, path: Any, dir_fd: int | None, follow: bool) -> Any:
        if isinstance(path, int) or self._is_idle():
            return path
        absolute = self._absolute(path, dir_fd)
        real = self._redirects.for_reading(absolute, follow)
        if real == absolute and absolute.startswith(f"{_real.getcwd()}/") and dir_fd is None:
            return path  # An error then quotes the path as the script gave it.
        return os.fsencode(real) if isinstance(os.fspath(path), bytes) else real

    def read(self, real: Any, path: Any = ".", *args: Any, **kwargs: Any) -> Any:
        try:
            place = self._to_read(path, kwargs.get("dir_fd"), kwargs.get("follow_symlinks", True))
        except OSError:
            if real is _real.access:
                return False
            raise
        return real(place, *args, **kwargs)

    def read_link(self, real: Any, path: Any, *, dir_fd: int | None = None) -> Any:
        return real(self._to_read(path, dir_fd, follow=False), dir_fd=dir_fd)

    def open(self, real: Any, path: Any, flags: int, mode: int = 0o777, **kwargs: Any) -> Any:
        dir_fd = kwargs.get("dir_fd")
        if not flags & WRITING:
            path = self._to_read(path, dir_fd, follow=not flags & os.O_NOFOLLOW)
        elif not self._is_supervised:
            path = self._redirects.for_opening(self._absolute(path, dir_fd), flags)
        return real(path, flags, mode, **kwargs)

    def opener(self, path: Any, flags: int) -> int:
        return int(self.open(_real.open, path, flags, 0o666))

    def open_file(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        """Open a file through an opener, so that the file object keeps the name that the script
        gave.

        A script's own opener is left in place, since it calls the patched `os.open`.
        """
        if len(args) < 8:
            kwargs["opener"] = kwargs.get("opener") or self.opener
        return real(*args, **kwargs)

    def _entries(self, path: Any) -> list[Any] | None:
        """Return the names in a folder, or None if the real folder will do."""
        if self._is_idle():
            return None
        absolute = self._absolute(path)
        spot = self._redirects.locate(absolute)
        is_direct = spot.real == spot.path == os.path.normpath(absolute)
        if is_direct and spot.path.rstrip("/") not in self._redirects.ledger.targets:
            return None
        names = self._redirects.entries(absolute)
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def listdir(self, real: Any, path: Any = None) -> Any:
        entries = self._entries("." if path is None else path)
        return real(path) if entries is None else entries

    def scandir(self, real: Any, path: Any = None) -> Any:
        if (entries := self._entries(folder := "." if path is None else path)) is None:
            return real(path)
        return _Listing(_Entry(folder, name) for name in entries)

    def create(self, real: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        absolute = self._absolute(path, kwargs.pop("dir_fd", None))
        if place := self._redirects.for_creating(absolute, is_folder=real is _real.mkdir):
            real(place, *args, **kwargs)

    def symlink(self, real: Any, src: Any, dst: Any, *_: Any, **kwargs: Any) -> None:
        self.create(partial(real, src), dst, dir_fd=kwargs.get("dir_fd"))

    def remove(self, real: Any, path: Any, *, dir_fd: int | None = None) -> None:
        self._redirects.remove(self._absolute(path, dir_fd), is_folder=real is _real.rmdir)

    def rename(self, _: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        self._redirects.rename(*self._both(src, dst, kwargs))

    def link(self, _: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        self._redirects.link(*self._both(src, dst, kwargs), kwargs.get("follow_symlinks", True))

    def _both(self, src: Any, dst: Any, kwargs: dict[str, Any]) -> tuple[str, str]:
        old = self._absolute(src, kwargs.get("src_dir_fd"))
        return old, self._absolute(dst, kwargs.get("dst_dir_fd"))

    def truncate(self, real: Any, path: Any, length: int) -> None:
        if not isinstance(path, int):
            path = self._redirects.for_opening(self._absolute(path), os.O_WRONLY)
        real(path, length)

    def set_attributes(
        self, real: Any, path: Any, *args: Any, is_on_link: bool = False, **kwargs: Any
    ) -> None:
        place: int | str | None
        if isinstance(path, int):
            self._redirects.ledger.update()
            named = _real.readlink(f"/proc/self/fd/{path}")
            place = path if self._redirects.is_writable(named) else None
        else:
            follow = kwargs.get("follow_symlinks", not is_on_link)
            place = self._redirects.for_attributes(
                self._absolute(path, kwargs.get("dir_fd")), follow
            )
        if place is not None:
            real(place, *args, **kwargs)


class _Listing(Iterator["_Entry"]):
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator["_Entry"]) -> None:
        self._entries = entries

    def __next__(self) -> "_Entry":
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def close(self, *_: object) -> None: ...

    __exit__ = close


class _Entry:
    """An `os.DirEntry` for a name in a folder that has redirects."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name = name
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)  # noqa: PTH118
        self._folder = folder if isinstance(folder, int) else None

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, dir_fd=self._folder, follow_symlinks=follow_symlinks)

    def _is(self, test: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, follow_symlinks=False)

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


def _redirected_file_class(calls: _Calls) -> type:
    """Return a stand-in for `io.FileIO`, of which every opened file counts as an instance."""

    class Alike(type):
        def __instancecheck__(cls, instance: object) -> bool:
            if cls is FileIO:
                return isinstance(instance, _real.FileIO)
            return super().__instancecheck__(instance)

    class FileIO(_real.FileIO, metaclass=Alike):  # type: ignore[misc,name-defined]
        def __init__(
            self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None
        ) -> None:
            super().__init__(file, mode, closefd, opener or calls.opener)

    return FileIO
