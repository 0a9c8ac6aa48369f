"""Running a command so that none of its processes outlives it, the worker or the controller.

A guardian process stands between the worker and the command. It adopts the command's orphans, and
kills them all when its pipe to the worker closes, which happens even after `kill -9`. It also holds
the shield that protects the user's files, and lifts it once the last process has ended.
"""

import ctypes
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil

from ..protection import Writes
from ..protection.shield import Shield

_PR_SET_CHILD_SUBREAPER = 36
_ROLL_CALL_SECONDS = 0.02


class Guardian:
    """The worker's handle on a guardian process, which starts the command at once."""

    def __init__(self, become_command: Callable[[], NoReturn], log: int, shield: Shield) -> None:
        self.writes: Writes = {}
        """What the command wrote, which is known after `close`."""
        self.channel, theirs = Pipe()
        """Delivers the command's exit code, or the negated number of the signal that killed it."""
        self._pid = os.fork()
        if not self._pid:
            self.channel.close()
            _guard(become_command, theirs, log, shield)
        theirs.close()
        shield.release()

    def processes(self) -> list[psutil.Process]:
        """Return all processes of the command, orphans included."""
        return psutil.Process(self._pid).children(recursive=True)

    def suspend_launchers(self, ranks: set[int]) -> None:
        """Suspend the parent processes of the ranks with these process ids.

        Otherwise a wrapper script takes their early exit for success, and runs its next command.
        """
        ours = self.processes()
        for process in (process for process in ours if process.pid in ranks):
            with suppress(psutil.Error):
                for parent in process.parents():
                    if parent in ours and parent.pid not in ranks:
                        parent.suspend()

    def close(self) -> None:
        """Kill the command's processes, collect `writes`, and wait for the guardian to end."""
        if self.channel.closed:
            return
        # Closing alone is not enough: a run that was forked later holds a copy of the pipe.
        with suppress(OSError):
            self.channel.send(None)
        with suppress(OSError, EOFError), self.channel:
            while not isinstance(last := self.channel.recv(), dict):  # The exit code comes first.
                pass
            self.writes = last
        with suppress(ChildProcessError):  # The fork server has started this guardian.
            os.waitpid(self._pid, 0)


def _guard(
    become: Callable[[], NoReturn], channel: Connection, log: int, shield: Shield
) -> NoReturn:
    try:
        os.setsid()  # so that it survives the killing of the worker's group
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        os.dup2(log, 1)
        os.dup2(log, 2)
        if not (command := os.fork()):
            channel.close()
            os.setsid()  # a wrapper's `kill 0` then spares the guardian
            shield.enter()
            become()
        try:
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
                # The guardian must outlive the worker, to clean up.
                signal.signal(number, signal.SIG_IGN)
            shield.serve()
            _watch(command, channel)
        finally:
            _kill_descendants()
            writes = shield.lift()
        with suppress(OSError):  # The worker has been killed.
            channel.send(writes)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _watch(command: int, channel: Connection) -> None:
    while not channel.poll(_ROLL_CALL_SECONDS):
        with suppress(OSError):  # no child is left, or no worker
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == command:
                    channel.send(os.waitstatus_to_exitcode(ended[1]))


def _kill_descendants() -> None:
    while left := psutil.Process().children(recursive=True):
        for process in left:
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        with suppress(ChildProcessError):
            os.waitpid(-1, 0)
