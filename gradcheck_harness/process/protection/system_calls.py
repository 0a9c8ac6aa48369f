"""The system calls that can change a file, and what the supervisor does for each."""

import ctypes
import errno
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from . import AT_SYMLINK_NOFOLLOW, SUPERVISED_PATH, is_special
from .redirects import Redirects

GO_ON = "the kernel makes the call"
DONE = "the call has succeeded"
UNSUPPORTED = (425, 437, 463, 466)
"""io_uring_setup, openat2, setxattrat and removexattrat. Their callers fall back on older calls."""

_AT_FDCWD, _AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = -100, 0x200, 0x400
_RENAME_NOREPLACE = 1
_LONGEST_PATH = 4096


class Descriptor(NamedTuple):
    """A file that the supervisor has opened, and that becomes the caller's."""

    number: int
    flags: int


Result = str | Descriptor


class SystemCall(NamedTuple):
    """How to read a call, and the function that makes it on the redirected path."""

    action: Callable[["StoppedCall", Redirects], Result]
    parameters: list[str]
    implied: dict[str, int]
    """The values that an older call implies for the parameters that it lacks."""


class StoppedCall:
    """One system call of a stopped process."""

    def __init__(self, process: int, call: SystemCall, values: Sequence[int]) -> None:
        self.action, self._process = call.action, f"/proc/{process}"
        self.values = call.implied | dict(zip(call.parameters, values, strict=False))

    def number(self, name: str, default: int = 0) -> int:
        """Return a parameter of C's type `int`."""
        return ctypes.c_int(self.values.get(name, default)).value

    def text(self, name: str) -> str:
        """Return a string from the caller's memory."""
        if not (address := self.values.get(name)):
            return ""
        memory = os.open(f"{self._process}/mem", os.O_RDONLY)
        try:
            return os.fsdecode(os.pread(memory, _LONGEST_PATH, address).partition(b"\0")[0])
        finally:
            os.close(memory)

    def paths(self, redirects: Redirects, prefix: str = "") -> tuple[str, str]:
        """Return a path argument made absolute: as the kernel sees it, and as the run does."""
        given = re.sub(r"^/proc/self(?=/)", self._process, self.text(f"{prefix}path"))
        if given.startswith("/"):
            return given, given
        folder = self.number(f"{prefix}folder", _AT_FDCWD)
        if not given and folder == _AT_FDCWD:
            raise OSError(errno.ENOENT, "the path is empty")
        link = f"{self._process}/cwd" if folder == _AT_FDCWD else f"{self._process}/fd/{folder}"
        real = str(Path(link).readlink())
        if not given:  # The call is on an open file, which may be a pipe or have no name.
            return real, real if real.startswith("/") and os.path.lexists(real) else link
        return f"{real}/{given}", f"{redirects.known_as(real)}/{given}"


def _leads_to(given: str, place: str, follow: bool) -> bool:
    """Return whether the kernel, which knows of no redirects, would get to the same place."""
    if is_special(os.path.normpath(given)):
        return True
    folder, _, name = given.rstrip("/").rpartition("/")
    resolved = os.path.realpath(given) if follow else f"{os.path.realpath(folder + '/')}/{name}"
    return resolved.replace("//", "/") == place


def _open(request: StoppedCall, redirects: Redirects) -> Result:
    (given, path), flags = request.paths(redirects), request.number("open_flags")
    place = redirects.for_opening(path, flags)
    if _leads_to(given, place, follow=not flags & (os.O_NOFOLLOW | os.O_EXCL)):
        return GO_ON
    return Descriptor(os.open(place, flags, request.number("mode")), flags & os.O_CLOEXEC)


def _truncate(request: StoppedCall, redirects: Redirects) -> Result:
    place = redirects.for_opening(request.paths(redirects)[1], os.O_WRONLY)
    os.truncate(place, request.values["length"])
    return DONE


def _create(request: StoppedCall, redirects: Redirects) -> Result:
    """Make a folder, a symbolic link or a named pipe."""
    given, path = request.paths(redirects)
    is_folder = not request.values.keys() & {"target", "device"}
    if (place := redirects.for_creating(path, is_folder)) is None:
        return DONE
    if _leads_to(given, place, follow=False):
        return GO_ON
    if is_folder:
        Path(place).mkdir(request.number("mode"))
    elif "target" in request.values:
        Path(place).symlink_to(request.text("target"))
    else:
        os.mknod(place, request.number("mode"))
    return DONE


def _remove(request: StoppedCall, redirects: Redirects) -> Result:
    if (path := request.paths(redirects)[1]) != SUPERVISED_PATH:
        redirects.remove(path, is_folder=bool(request.number("flags") & _AT_REMOVEDIR))
    return DONE


def _rename(request: StoppedCall, redirects: Redirects) -> Result:
    if (flags := request.number("flags")) & ~_RENAME_NOREPLACE:
        raise OSError(errno.EINVAL, "as on a file system that cannot exchange two files")
    old, new = (request.paths(redirects, prefix)[1] for prefix in ("", "new_"))
    redirects.rename(old, new, may_replace=not flags)
    return DONE


def _link(request: StoppedCall, redirects: Redirects) -> Result:
    old, new = (request.paths(redirects, prefix)[1] for prefix in ("", "new_"))
    follow = bool(request.number("flags") & _AT_SYMLINK_FOLLOW) or is_special(old)
    redirects.link(old, new, follow)
    return DONE


def _set_attributes(request: StoppedCall, redirects: Redirects) -> Result:
    """Set times, owners and permissions only on files that the run itself created."""
    given, path = request.paths(redirects)
    if is_special(path):
        return GO_ON
    if not request.text("path"):
        redirects.ledger.update()
        return GO_ON if redirects.is_writable(given) else DONE
    follow = not request.number("flags") & AT_SYMLINK_NOFOLLOW
    place = redirects.for_attributes(path, follow)
    return GO_ON if place and _leads_to(given, place, follow) else DONE


_CREAT = {"open_flags": os.O_WRONLY | os.O_CREAT | os.O_TRUNC}
_ON_THE_LINK = {"flags": AT_SYMLINK_NOFOLLOW}
_TWO_PATHS = "folder path new_folder new_path"
_TABLE: dict[str, tuple[int, int | None, Callable[[StoppedCall, Redirects], Result], str]] = {
    # The numbers on x86-64 and on Arm, which has only the newer calls.
    "open": (2, None, _open, "path open_flags mode"),
    "creat": (85, None, _open, "path mode"),
    "openat": (257, 56, _open, "folder path open_flags mode"),
    "truncate": (76, 45, _truncate, "path length"),
    "mkdir": (83, None, _create, "path mode"),
    "mkdirat": (258, 34, _create, "folder path mode"),
    "mknod": (133, None, _create, "path mode device"),
    "mknodat": (259, 33, _create, "folder path mode device"),
    "symlink": (88, None, _create, "target path"),
    "symlinkat": (266, 36, _create, "target folder path"),
    "link": (86, None, _link, "path new_path"),
    "linkat": (265, 37, _link, f"{_TWO_PATHS} flags"),
    "rename": (82, None, _rename, "path new_path"),
    "renameat": (264, 38, _rename, _TWO_PATHS),
    "renameat2": (316, 276, _rename, f"{_TWO_PATHS} flags"),
    "unlink": (87, None, _remove, "path"),
    "rmdir": (84, None, _remove, "path"),
    "unlinkat": (263, 35, _remove, "folder path flags"),
    "chmod": (90, None, _set_attributes, "path"),
    "fchmod": (91, 52, _set_attributes, "folder"),
    "fchmodat": (268, 53, _set_attributes, "folder path"),
    "fchmodat2": (452, 452, _set_attributes, "folder path mode flags"),
    "chown": (92, None, _set_attributes, "path"),
    "fchown": (93, 55, _set_attributes, "folder"),
    "lchown": (94, None, _set_attributes, "path"),
    "fchownat": (260, 54, _set_attributes, "folder path owner group flags"),
    "utime": (132, None, _set_attributes, "path"),
    "utimes": (235, None, _set_attributes, "path"),
    "futimesat": (261, None, _set_attributes, "folder path"),
    "utimensat": (280, 88, _set_attributes, "folder path times flags"),
    "setxattr": (188, 5, _set_attributes, "path"),
    "lsetxattr": (189, 6, _set_attributes, "path"),
    "fsetxattr": (190, 7, _set_attributes, "folder"),
    "removexattr": (197, 14, _set_attributes, "path"),
    "lremovexattr": (198, 15, _set_attributes, "path"),
    "fremovexattr": (199, 16, _set_attributes, "folder"),
}
_IMPLIED = {
    "creat": _CREAT,
    "rmdir": {"flags": _AT_REMOVEDIR},
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), _ON_THE_LINK),
}
SYSTEM_CALLS = {
    machine: {
        number: SystemCall(action, parameters.split(), _IMPLIED.get(name, {}))
        for name, (*numbers, action, parameters) in _TABLE.items()
        if (number := numbers[column]) is not None
    }
    for column, machine in enumerate(("x86_64", "aarch64"))
}
"""The supervised calls, by machine architecture and call number."""
