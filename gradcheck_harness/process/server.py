"""The fork server and its workers.

Importing TE takes 10 s or more, so this process does it once, leaves CUDA untouched, and forks a
worker whenever the controller asks. It ends, with all its workers, when the controller's end of
the socket closes, even by `kill -9`.
"""

import ctypes
import faulthandler
import gc
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from ..core.errors import UsageError
from ..core.workload import all_workloads
from ..devices.machine import versions
from ..devices.startup import load_engine
from .messages import IN_WORKER, Ended, Fork, Kill

_PR_SET_PDEATHSIG = 1


def main() -> None:
    """Import torch and TE, and then serve the controller's requests until it disconnects."""
    control = Connection(int(sys.argv[1]))
    os.set_inheritable(control.fileno(), False)
    faulthandler.enable()
    gc.disable()
    after_fork: Callable[[], None] | None = None
    if before_imports := control.recv():
        with suppress(OSError):  # The worker will meet the same error, and report it.
            after_fork = before_imports()
    try:
        make_engine, gpus = load_engine(sys.argv[2], sys.argv[3:])
    except UsageError as error:
        control.send(error)
        return
    from . import worker

    for workload in all_workloads():
        pkgutil.resolve_name(workload.trainer)  # so that no worker has to import it

    serve = partial(worker.serve, make_engine)
    gc.freeze()  # collections in workers then skip the millions of objects made by the imports
    children: set[int] = set()
    with suppress(EOFError, OSError):
        control.send((gpus, versions()))
        while True:
            request = control.recv()
            if isinstance(request, Fork):
                channel, log = recv_handle(control), recv_handle(control)
                if not (pid := os.fork()):
                    control.close()
                    _become_worker(request, Connection(channel), log, serve)
                os.close(channel)
                os.close(log)
                if after_fork:
                    after_fork()
                children.add(pid)
                control.send(pid)
            elif isinstance(request, Ended):
                flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
                control.send([pid for pid in request.pids if os.waitid(os.P_PID, pid, flags)])
            else:
                control.send(_kill(request, children))
    _kill(Kill(tuple(children), wait=True), children)


def _kill(request: Kill, children: set[int]) -> list[int]:
    for pid in children.intersection(request.pids):
        for kill in (os.killpg, os.kill):  # its group, unless it has not yet made one
            with suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)
    awaited = request.pids if request.wait else ()
    children.difference_update(awaited)
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in awaited]


def _become_worker(
    request: Fork, channel: Connection, log: int, serve: Callable[[Connection], None]
) -> NoReturn:
    try:
        os.setpgid(0, 0)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.register(signal.SIGUSR1)  # lets the controller ask where a case hangs
        os.chdir(request.folder)
        sys.path[:] = dict.fromkeys([*request.import_path, *sys.path, request.folder])
        os.environ.update(request.environment, **{IN_WORKER: "1"})
        serve(channel)
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
