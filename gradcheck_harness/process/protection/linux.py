"""The C library, for the system calls that Python does not offer."""

import ctypes
import os
import struct

_LIBC = ctypes.CDLL(None, use_errno=True)
_AT_SYMLINK_NOFOLLOW, _STATX_BTIME = 0x100, 0x800
_STATX_BYTES, _OFFSET_OF_BIRTH = 256, 80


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
        call("statx", 0, path, _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, ctypes.addressof(about))
    except (OSError, AttributeError):
        return None
    seconds, nanoseconds = struct.unpack_from("qI", about, _OFFSET_OF_BIRTH)
    is_known = struct.unpack_from("I", about)[0] & _STATX_BTIME
    return int(seconds * 10**9 + nanoseconds) if is_known else None
