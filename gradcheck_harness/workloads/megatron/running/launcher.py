"""Starting the ranks of one run, as torchrun would, but also on fewer GPUs than ranks."""

import os
import pickle
import socket
import sys
from pathlib import Path
from typing import NoReturn

import torch

from ....core.launch import Launch
from ....process.command.forked import as_new_python
from ....process.command.inside import UNLESS_SET, on_shared_gpu
from ....process.command.started import Caches
from ....record.live.messages import Order
from ....sources.files import GraphSource
from ..case import MegatronCase
from ..jobs.dropped import may_be_read_at_import
from ..jobs.graphs import shifts_within_steps
from ..jobs.plain import neutral_flags
from ..references import flags_of
from . import rank
from .entry import Entry

_OF_OTHER_LAUNCHERS = ("TORCHELASTIC_", "SLURM_")


def become_launcher(
    case: MegatronCase,
    source: GraphSource | None,
    order: Order,
    launch: Launch,
    folder: Path,
    caches: Caches,
) -> NoReturn:
    """Fork the job's ranks, and exit with the status of the first one that fails, or else 0.

    The guardian process then ends any ranks that remain.
    """
    job, ranks = case.job, case.processes
    flags = flags_of(order.run, job.flags)
    left_out = [flag for flag in neutral_flags(job.flags) if flag not in flags]
    shifts = shifts_within_steps(job.flags, order.request.compares_graphs)
    task = rank.RankTask(
        *(order, flags, Entry.of(case, launch), source, shifts, caches),
        left_out=left_out,
        watched_lines=launch.watched_lines,
    )
    (folder / rank.TASK).write_bytes(pickle.dumps(task))

    # This process holds the port from the start, so that no other job can take it.
    server = socket.create_server(("127.0.0.1", 0))
    port = server.getsockname()[1]
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OF_OTHER_LAUNCHERS)}
    for name in launch.imported_with:  # A search may run the job without one of these variables.
        del inherited[name]
        inherited |= {name: launch.environment[name]} if name in launch.environment else {}
    shared = UNLESS_SET | inherited | job.environment
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    shared["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    # torch and TE read some variables on import. Importing them again takes 20 s, so a rank is a
    # new Python only if such a variable differs.
    imports_again = any(
        os.environ.get(name) != shared.get(name) and may_be_read_at_import(name)
        for name in (*job.environment, *launch.imported_with)
    )
    for number in range(ranks):
        if not os.fork():
            server.close()
            _become_rank(shared | _place(number, launch.gpus), folder, imports_again)
    _store = torch.distributed.TCPStore(  # type: ignore[attr-defined]
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach()
    )
    for _ in range(ranks):
        if code := os.waitstatus_to_exitcode(os.wait()[1]):
            os._exit(code if code > 0 else 128 - code)
    os._exit(0)


def _place(number: int, gpus: tuple[str, ...]) -> dict[str, str]:
    """Return the variables that give a rank one GPU, in rotation from the worker's own GPU."""
    own = os.environ.get("CUDA_VISIBLE_DEVICES")
    first = gpus.index(own) if own in gpus else 0
    gpu = gpus[(first + number) % len(gpus)] if gpus else ""
    return on_shared_gpu(number, 0) | {"RANK": str(number), "CUDA_VISIBLE_DEVICES": gpu}


def _become_rank(environment: dict[str, str], folder: Path, imports_again: bool) -> NoReturn:
    if not imports_again:
        as_new_python(environment)
        rank.main(str(folder))
    code = f"import sys; sys.path[:] = {sys.path!r}; from {rank.__name__} import main; "
    os.execve(sys.executable, [sys.executable, "-c", f"{code}main({str(folder)!r})"], environment)
