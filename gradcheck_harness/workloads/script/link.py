"""One process's recorder, and its line to the worker."""

import os
import re
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import NoReturn

import torch

from ...failure import Failure
from ...judge.exceptions import as_data
from ...judge.recorder import Key, Recorder, Remarks, Step
from ...judge.recording import Packed
from . import messages
from .messages import Failed, Finished, Hello, Lacks, Names, Order, Welcome
from .startup import number_in

_NO_GPU = re.compile("not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|_cuda_setDevice")
_NEVER_CALL_THE_SCRIPT = tuple(
    f"gradcheck_harness/{module}.py"
    for module in (
        "judge/snapshot",
        "judge/recorder",
        "workloads/script/names",
        "workloads/megatron/tensors",
    )
)


class Link:
    """A process becomes a rank at its first optimizer step. Launchers and loaders never do."""

    def __init__(self, folder: Path, order: Order) -> None:
        self._folder, self.order = folder, order
        self.reset()

    def reset(self) -> None:
        """A forked child has recorded nothing."""
        self.recorder = Recorder(0, self.order.request, self._deliver)
        self.names: Names = []
        self.first_names: Names = []
        self.finished = False
        self._channel: Connection | None = None

    @property
    def remarks(self) -> Remarks:
        return self.recorder.remarks

    @property
    def is_rank(self) -> bool:
        return self._channel is not None

    def become_rank(self) -> None:
        rank, world_size = _place_in_group()
        self._channel = self._connect()
        self.send(Hello(os.getpid(), rank, world_size))
        welcome: Welcome = messages.receive(self._channel)
        self.recorder.rank, self.recorder.step = rank, welcome.next_step
        self.first_names = welcome.names
        if welcome.next_step > 1:
            welcome.remarks.stray_write = welcome.remarks.stray_write or self.remarks.stray_write
            self.recorder.remarks = welcome.remarks

    def send(self, message: object) -> None:
        assert self._channel is not None
        messages.send(self._channel, message)

    def finish(self, at_limit: bool) -> None:
        self.finished = True
        if self.order.run == "graphed" and not self.remarks.replays:
            self.remarks.notes.append(f"Rank {self.recorder.rank} replayed no graph.")
        self.send(Finished(self.recorder.finish(), self.names, at_limit))
        if at_limit and self._channel:
            _flush_output()
            with suppress(EOFError):
                self._channel.recv_bytes()

    def report(self, error: BaseException) -> None:
        raised = as_data(error, self.order.run, rank=self._rank())
        failure = raised.failure
        if _is_ours(error):
            text = (
                f"The recorder raised {failure.exception}: {failure.text}. That is a fault of "
                "gradcheck-harness, and not of the script."
            )
            failure = Failure("usage", rank=failure.rank, text=text)
        elif self.order.emulated and _NO_GPU.search(failure.text):
            hint = (
                "Without a GPU, the script must keep its tensors on the CPU, as with "
                '`"cuda" if torch.cuda.is_available() else "cpu"`.'
            )
            failure = replace(failure, text=f"{failure.text.rstrip('.')}. {hint}")
        self._fail(failure, raised.trace)

    def refuse(self, text: str) -> NoReturn:
        """End the run. The script could catch an exception, and go on without graphs."""
        self._fail(Failure("usage", run=self.order.run, rank=self._rank(), text=text), "")
        os._exit(1)

    def lack(self, text: str) -> NoReturn:
        self.send(Lacks(text))
        os._exit(1)

    def keeps(self, key: Key, any_step: bool = False) -> bool:
        """Return whether the whole tensor is wanted."""
        request = self.order.request
        wanted = bool(request.whole) if any_step else self.recorder.step in request.whole
        return wanted and key.role != "start" and (request.keys is None or key[:3] in request.keys)

    def _fail(self, failure: Failure, trace: str) -> None:
        self.finished = True
        _flush_output()
        with suppress(OSError):  # the run is over
            messages.send(self._channel or self._connect(), Failed(failure, trace))

    def _rank(self) -> int:
        return self.recorder.rank if self.is_rank else _place_in_group()[0]

    def _connect(self) -> Connection:
        with messages.socket_in(self._folder) as address:
            return Client(address)

    def _deliver(self, step: Step) -> None:
        self.send((step._replace(whole=None), None if step.whole is None else Packed(step.whole)))


def _is_ours(error: BaseException) -> bool:
    """A GPU's errors are runtime errors, and surface wherever the next wait is."""
    frames = traceback.extract_tb(error.__traceback__)
    recording = any(frame.filename.endswith(_NEVER_CALL_THE_SCRIPT) for frame in frames)
    return recording and isinstance(error, Exception) and not isinstance(error, RuntimeError)


def _place_in_group() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return number_in("RANK", 0), number_in("WORLD_SIZE", 1)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # the script may have closed or replaced it
            stream.flush()
