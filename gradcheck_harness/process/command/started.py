"""The processes of one run, which may be started before the worker is ready to listen to them.

Such a run has a head start: it gets as far as `import torch`, and waits there for the worker. This
module imports no torch, so that the fork server can start a run before its own imports.
"""

import shutil
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple, NoReturn

from ...record.live.channel import socket_in
from ..protection import Method
from ..protection.shield import Shield
from .guardian import Guardian
from .output import Output

Caches = dict[str, str] | None
"""The folders that stay writable, by their variables. It is None if files are not protected."""
Become = Callable[[Path, Caches], NoReturn]
"""Turns a forked child into the program, given the run's private folder."""


class StartedRun:
    """A program that has been started, with its private folder, its socket and its output."""

    def __init__(self, become: Become, method: Method, caches: Caches) -> None:
        def start() -> NoReturn:
            self.socket.close()
            become(self.folder, caches)

        with ExitStack() as stack:
            self.output = stack.enter_context(closing(Output()))
            self.folder = Path(tempfile.mkdtemp(prefix="gradcheck-")).resolve()
            self.socket = stack.enter_context(socket.socket(socket.AF_UNIX))
            with ExitStack() as unless_guarded:
                unless_guarded.callback(shutil.rmtree, self.folder, ignore_errors=True)
                with socket_in(self.folder) as address:
                    self.socket.bind(address)
                self.socket.listen(socket.SOMAXCONN)
                shield = Shield(method, self.folder, list((caches or {}).values()))
                self.guardian = Guardian(start, self.output.fileno(), shield)
                unless_guarded.pop_all()
            self._files = stack.pop_all()

    def close(self) -> None:
        """Kill the program if it is still running, and remove all that it left."""
        with self._files:
            self.guardian.close()
        shutil.rmtree(self.folder, ignore_errors=True)  # in case the guardian was killed

    def let_go(self) -> None:
        """Close this process's descriptors, after a forked child has taken over the run."""
        with self._files:
            self.guardian.channel.close()


class HeadStart(NamedTuple):
    """A run that was started before it is due, and what it was started with."""

    run: StartedRun
    become: Become
    method: Method
    overlaps: bool
    """Whether another run was training when this one started."""
