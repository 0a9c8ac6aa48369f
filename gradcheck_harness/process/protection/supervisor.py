"""Redirecting the writes of every program, through a seccomp filter that notifies a supervisor.

The kernel stops each system call that could change a file, and shows it to the supervisor. If the
call touches nothing of the user's, it goes on. Otherwise the supervisor makes it on the redirected
path, and hands back the result. Should the supervisor die, all such calls fail. This needs Linux
5.9 and no privilege, and Docker's default profile allows it.
"""

import ctypes
import errno
import fcntl
import os
import platform
import select
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from . import call
from .redirects import WRITING, Redirects
from .system_calls import GO_ON, SYSTEM_CALLS, UNSUPPORTED, Descriptor, StoppedCall


class _Architecture(NamedTuple):
    audit_number: int
    seccomp_call: int


_ARCHITECTURES = {
    "x86_64": _Architecture(0xC000003E, 317),
    "aarch64": _Architecture(0xC00000B7, 277),
}
_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 8, 32
_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x50000
_OFFSET_OF_NUMBER, _OFFSET_OF_ARCHITECTURE, _OFFSET_OF_ARGUMENTS = 0, 4, 16
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_RESPONSE, _NEW_DESCRIPTOR = struct.Struct("QqiI"), struct.Struct("QIIII")
_CONTINUE = 1


def install_filter() -> int:
    """Filter this process and its descendants. Return the descriptor for their supervisor."""
    if (machine := platform.machine()) not in _ARCHITECTURES:
        raise OSError(f"the system calls of {machine} are not known")
    instructions = _program(machine)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *i) for i in instructions))
    program = ctypes.create_string_buffer(
        struct.pack("HP", len(instructions), ctypes.addressof(code))
    )
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    number, address = _ARCHITECTURES[machine].seccomp_call, ctypes.addressof(program)
    with suppress(OSError):  # From Linux 5.19, no signal interrupts a call that is being handled.
        return call("syscall", number, _SET_MODE_FILTER, _NEW_LISTENER | _WAIT_KILLABLE, address)
    return call("syscall", number, _SET_MODE_FILTER, _NEW_LISTENER, address)


def _program(machine: str) -> list[tuple[int, int, int, int]]:
    """Return the filter in classic BPF: an operation, two distances to jump, and an operand."""
    program = [
        (_LOAD, 0, 0, _OFFSET_OF_ARCHITECTURE),
        (_JUMP_IF_EQUAL, 1, 0, _ARCHITECTURES[machine].audit_number),
        (_RETURN, 0, 0, _ALLOW),
        (_LOAD, 0, 0, _OFFSET_OF_NUMBER),
    ]
    for number, known in SYSTEM_CALLS[machine].items():
        body = [(_RETURN, 0, 0, _NOTIFY)]
        if "open_flags" in known.parameters:  # Reading is never slowed.
            offset = _OFFSET_OF_ARGUMENTS + 8 * known.parameters.index("open_flags")
            checks = [(_LOAD, 0, 0, offset), (_JUMP_IF_ANY_BIT, 0, 1, WRITING)]
            body = [*checks, *body, (_RETURN, 0, 0, _ALLOW)]
        program += [(_JUMP_IF_EQUAL, 0, len(body), number), *body]
    for number in UNSUPPORTED:
        program += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS)]
    return [*program, (_RETURN, 0, 0, _ALLOW)]


def supervise(listener: int, redirects: Redirects) -> None:
    """Answer system calls until the last filtered process has ended."""
    poller, calls = select.poll(), SYSTEM_CALLS[platform.machine()]
    poller.register(listener, select.POLLIN)
    try:
        while poller.poll()[0][1] & select.POLLIN:
            with suppress(FileNotFoundError):  # The caller has been interrupted or killed.
                fcntl.ioctl(listener, _RECEIVE, notification := bytearray(_NOTIFICATION.size))
                ticket, process, _, number, _, _, *values = _NOTIFICATION.unpack(notification)
                request = StoppedCall(process, calls[number], values)
                response = _answer(listener, ticket, request, redirects)
                fcntl.ioctl(listener, _SEND, bytearray(_RESPONSE.pack(ticket, *response)))
    finally:
        os.close(listener)


def _answer(
    listener: int, ticket: int, request: StoppedCall, redirects: Redirects
) -> Sequence[int]:
    """Return the call's value, its error, and whether the kernel should make the call itself."""
    try:
        result = request.action(request, redirects)
        if isinstance(result, Descriptor):
            try:
                given = _NEW_DESCRIPTOR.pack(ticket, 0, result.number, 0, result.flags)
                return fcntl.ioctl(listener, _ADD_DESCRIPTOR, bytearray(given)), 0, 0
            finally:
                os.close(result.number)
    except OSError as error:
        return 0, -(error.errno or errno.EIO), 0
    return 0, 0, _CONTINUE if result is GO_ON else 0
