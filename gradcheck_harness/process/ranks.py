"""A group of ranks: a process each, forked from the worker, which gathers what they record."""

import ctypes
import os
import pickle
import select
import signal
import sys
import tempfile
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NoReturn

from ..core.errors import Unsupported
from ..core.failure import Failure
from ..judge.loop_trial import Deliver, TrainRank
from ..record.exceptions import Raised
from ..record.recorder import Remarks, Step
from ..record.recording import Packed

_PR_SET_PDEATHSIG = 1
_ROLL_CALL_SECONDS = 1.0
_GRACE_MILLISECONDS = 50  # a dying rank closes its connections one by one


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def run_ranks(train: TrainRank, ranks: int, deliver: Deliver) -> list[Remarks]:
    """Raise what the first rank to fail did: the others then only fail for want of it."""
    if ranks == 1:
        return [train(0, deliver)]
    pids: list[int] = []
    channels: list[Connection] = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                ours, theirs = Pipe()
                if not (pid := os.fork()):
                    _become_rank(train, rank, ranks, Path(folder), theirs)
                theirs.close()
                pids.append(pid)
                channels.append(ours)
            return _gather(channels, pids, deliver)
        finally:
            # An orderly exit can hang in a collective, and all is recorded by now.
            for pid, channel in zip(pids, channels, strict=True):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                channel.close()


def _gather(channels: list[Connection], pids: list[int], deliver: Deliver) -> list[Remarks]:
    finished: dict[int, Remarks] = {}
    while running := [c for rank, c in enumerate(channels) if rank not in finished]:
        ready = wait(running, _ROLL_CALL_SECONDS)
        for rank, pid in enumerate(() if ready else pids):  # its child may hold its channel open
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | os.WNOHANG):
                raise _crash(rank, pid)
        for rank, channel in ((r, c) for r, c in enumerate(channels) if c in ready):
            try:
                message = pickle.loads(channel.recv_bytes())
            except (EOFError, OSError):
                raise _crash(rank, pids[rank]) from None
            if isinstance(message, Remarks):
                finished[rank] = message
            elif isinstance(message, Exception):
                _look_for_crashes(channels, pids)  # a rank that died is the likelier cause
                raise message
            else:
                step, packed = message
                deliver(step._replace(whole=packed and packed.tensors))
    return [finished[rank] for rank in range(len(channels))]


def _look_for_crashes(channels: list[Connection], pids: list[int]) -> None:
    for rank, channel in enumerate(channels):
        hang_up = select.poll()
        hang_up.register(channel, select.POLLHUP)
        if hang_up.poll(_GRACE_MILLISECONDS):
            raise _crash(rank, pids[rank])


def _crash(rank: int, pid: int) -> Raised:
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert ended is not None
    code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
    return Raised(Failure("crash", rank=rank, amount=code), "")


def _become_rank(
    train: TrainRank, rank: int, ranks: int, folder: Path, channel: Connection
) -> NoReturn:
    def send(message: object) -> None:
        channel.send_bytes(pickle.dumps(message))

    def deliver(step: Step) -> None:
        send((step._replace(whole=None), None if step.whole is None else Packed(step.whole)))

    try:
        die_with_parent()
        rendezvous = (folder / "rendezvous").as_uri()
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), GRADCHECK_RENDEZVOUS=rendezvous)
        try:
            send(train(rank, deliver))
        except (Raised, Unsupported) as error:
            send(error)
        channel.recv_bytes()  # stays until it is killed, so that no other rank misses it
    except BaseException:
        traceback.print_exc()
    os._exit(1)
