"""Keeping a checked program from changing the user's files. Imports no torch.

There are three methods, and a run gets the first that works on its machine:

- `overlay` mounts a private, writable layer over the file system. It needs namespaces.
- `redirect` works in Docker, which refuses namespaces. A `supervisor` is shown each system call
  that would change a file, and `redirects` says where that change goes instead.
- `python` is the same without the supervisor, so it covers only what `python_calls` patches.

`shield` applies a method to one run, and `caches` lists the folders that stay writable.
"""

import ctypes
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Literal

_LIBC = ctypes.CDLL(None, use_errno=True)
AT_SYMLINK_NOFOLLOW, _STATX_BTIME = 0x100, 0x800
_STATX_BYTES, _OFFSET_OF_BIRTH = 256, 80

Method = Literal["overlay", "redirect", "python", "none"]
Outcome = Literal["created", "changed", "removed"]
Writes = dict[str, Outcome]
"""What a run did to each path, or would have done without protection."""
SUPERVISED_PATH = "/proc/gradcheck-supervisor"
"""Removing this path succeeds only under a supervisor, which is how a process can tell."""
NAMESPACE_FILE = "namespace"
"""In a run's folder, it names the mount namespace that has the run's overlay."""


def call(function: str, *arguments: str | int | None) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    converted = [
        ctypes.c_long(value) if isinstance(value, int) else value and os.fsencode(value)
        for value in arguments
    ]
    if (result := int(getattr(_LIBC, function)(*converted))) < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def birth_time(path: str) -> int | None:
    """Return when a file was made, in nanoseconds, if its file system knows."""
    about = ctypes.create_string_buffer(_STATX_BYTES)
    try:
        call("statx", 0, path, AT_SYMLINK_NOFOLLOW, _STATX_BTIME, ctypes.addressof(about))
    except (OSError, AttributeError):
        return None
    seconds, nanoseconds = struct.unpack_from("qI", about, _OFFSET_OF_BIRTH)
    is_known = struct.unpack_from("I", about)[0] & _STATX_BTIME
    return int(seconds * 10**9 + nanoseconds) if is_known else None


def mount_namespace() -> str:
    """Return the identifier of this process's mount namespace."""
    return str(Path("/proc/self/ns/mnt").readlink())


def has_overlay(folder: Path) -> bool:
    """Return whether this process is inside the overlay of the run with this folder."""
    with suppress(OSError):
        return (folder / NAMESPACE_FILE).read_text() == mount_namespace()
    return False


def is_within(path: str, folder: str) -> bool:
    """Return whether an absolute path is the folder or lies in it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def is_special(path: str) -> bool:
    """Return whether a path leads to a device or to the kernel, and thus not to a user's file."""
    return f"{path}/".startswith(("/proc/", "/sys/", "/dev/")) and not is_within(path, "/dev/shm")
