"""The protection of one run, from the start of its first process to the removal of its traces."""

import os
import shutil
import socket
import stat
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from . import Method, Writes, birth_time, is_within, overlay, supervisor
from .redirects import LEDGER, Redirects


class Shield:
    """Protects the user's files from one run.

    It is created before the fork that starts the run. The child calls `enter`, and the parent
    `serve`.
    """

    def __init__(self, method: Method, folder: Path, shared: Sequence[str]) -> None:
        """`folder` is private to the run, and is removed after it.

        `shared` folders stay writable.
        """
        self._method, self._folder, self._shared = method, folder, shared
        # An overlay needs the ledger too: a process that a daemon starts, as for `srun`, is outside
        # the overlay.
        (folder / LEDGER).touch()
        self._started = (folder / LEDGER).stat().st_mtime_ns
        self._redirects = Redirects(str(folder), shared)
        self._to_run, self._to_supervisor = socket.socketpair()

    def enter(self) -> None:
        """Protect the files from this process, which is the run's first, and its descendants."""
        self._to_run.close()
        with self._to_supervisor:
            if self._method == "overlay":
                overlay.enter(self._folder, [*self._shared, str(self._folder)])
            elif self._method == "redirect":
                socket.send_fds(
                    self._to_supervisor, [b"."], [listener := supervisor.install_filter()]
                )
                os.close(listener)

    def serve(self) -> None:
        """In the parent of the run's first process, start the supervisor if one is needed."""
        self._to_supervisor.close()
        with self._to_run:
            for listener in socket.recv_fds(self._to_run, 1, 1)[1]:
                arguments = listener, self._redirects
                threading.Thread(target=supervisor.supervise, args=arguments, daemon=True).start()

    def release(self) -> None:
        """In any other process, close the inherited sockets that `enter` and `serve` use."""
        self._to_run.close()
        self._to_supervisor.close()

    def lift(self) -> Writes:
        """Remove all that the run left, once its processes have ended. Return what it wrote."""
        try:
            with self._redirects.ledger.locked():
                writes = overlay.writes(self._folder) | self._redirected_writes()
                self._remove_created()
            return writes
        finally:
            for folder in (*overlay.layer_folders(self._folder), self._folder):
                _remove_tree(folder)

    def _redirected_writes(self) -> Writes:
        ledger = self._redirects.ledger
        parents = {path.rpartition("/")[0] for path in ledger.created}
        found: Writes = dict.fromkeys(sorted(ledger.touched), "changed")
        found.update((p, "created") for p in sorted(ledger.created - parents) if os.path.lexists(p))
        for path, target in ledger.pointers():
            is_the_users = os.path.lexists(path) and path not in ledger.created
            found.pop(path, None)
            if is_the_users:
                found[path] = "changed" if target else "removed"
            elif target:
                found[path] = "created"
        return {path: how for path, how in found.items() if not is_within(path, str(self._folder))}

    def _remove_created(self) -> None:
        created = set(map(Path, self._redirects.ledger.created))
        for path in sorted(created, reverse=True):  # A folder follows its contents.
            with suppress(OSError):
                if path.parent.resolve() != path.parent:  # A link has replaced one of its folders.
                    continue
                if path.is_dir() and not path.is_symlink():
                    for left in sorted(path.rglob("*"), reverse=True):
                        self._remove(left, is_recorded=False)
                self._remove(path, is_recorded=True)

    def _remove(self, path: Path, is_recorded: bool) -> None:
        """Remove a file or an empty folder, if the run made it.

        Without a supervisor, another program may have created a file in a new folder, or moved one
        of the user's files there. Only the moved file is older than the run, and it must stay.
        """
        about = path.lstat()
        if self._method == "redirect":
            is_ours = is_recorded or stat.S_ISSOCK(about.st_mode)
        elif (born := birth_time(str(path))) is not None:
            is_ours = born >= self._started
        else:
            is_ours = is_recorded or about.st_mtime_ns >= self._started
        if is_ours:
            with suppress(OSError):
                (path.rmdir if stat.S_ISDIR(about.st_mode) else path.unlink)()


def _remove_tree(folder: Path) -> None:
    """Remove one of our folders, with the inaccessible folders that an overlay leaves in it."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
