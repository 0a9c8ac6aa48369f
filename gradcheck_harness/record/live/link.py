"""One process's recorder, and its connection to the worker."""

import os
import re
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import torch

from ...core.failure import Exceptional, Failure, Unusable
from ...core.gaps import Gap
from ...core.patches import refuse_with
from ...core.reference import GRAPHED
from ...core.results import AT_END
from ...devices.engine import StrayWrite
from ..exceptions import as_data
from ..recorder import Key, Recorder, Step
from ..recording import Packed
from ..remarks import Remarks
from . import channel, stacks
from .messages import Failed, Finished, FirstInventory, Hello, Inventory, Lacks, Order, Welcome
from .ranks import launched_rank, number_in

_NO_GPU = re.compile("not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|_cuda_setDevice")
_STAY_ON_CPU = (
    "Without a GPU, the script must keep its tensors on the CPU, as with "
    '`"cuda" if torch.cuda.is_available() else "cpu"`.'
)
_NEVER_CALL_THE_SCRIPT = tuple(
    f"/{module}.py"
    for module in (
        *("record/recorder", "live/tensors", "running/tensors"),
        *("recording/names", "recording/samples", "recording/state"),
    )
)


class Link:
    """Holds this process's recorder, and sends its steps, failures and remarks to the worker.

    A script's process becomes a rank at its first optimizer step. Launchers and data loaders never
    become ranks.
    """

    def __init__(self, folder: Path, order: Order) -> None:
        self._folder, self.order = folder, order
        self._channel: Connection | None = None
        self.is_capturing = False
        """Whether the eager run has begun a capture that has not succeeded yet."""
        self.reset()
        refuse_with(self.refuse)
        stacks.answer_when_asked(folder)
        if order.emulated:
            from ...devices.emulation.everywhere import emulate_graphs

            emulate_graphs(lambda _: setattr(self.remarks, "stray_write", StrayWrite()))

    def reset(self) -> None:
        """Start with nothing recorded and no connection, as a forked child must."""
        self.recorder = Recorder(0, self.order.request, self._deliver)
        self.inventory = Inventory()
        self.finished = False
        vars(self).pop("first_inventory", None)
        if self._channel:  # An inherited connection would hide the parent's exit from the worker.
            self._channel.close()
        self._channel = None

    @cached_property
    def first_inventory(self) -> Inventory | None:
        """What this rank found in the first run, or None during that run."""
        found: Inventory | None = self.tell(FirstInventory(self.rank))
        return found

    @property
    def rank(self) -> int:
        """This process's rank, or the rank that it would get if it took a step now."""
        return self.recorder.rank if self.is_rank else _place_in_group()[0]

    @property
    def remarks(self) -> Remarks:
        """What this process has noted besides its tensors."""
        return self.recorder.remarks

    @property
    def is_rank(self) -> bool:
        """Whether this process has introduced itself to the worker as a rank."""
        return self._channel is not None

    def become_rank(self) -> None:
        """Connect to the worker, and continue from any earlier process with the same rank."""
        rank, world_size = _place_in_group()
        self._channel = channel.connect(self._folder)
        self.send(Hello(os.getpid(), rank, world_size))
        welcome: Welcome = channel.receive(self._channel)
        self.recorder.rank, self.recorder.step = rank, welcome.next_step
        self.first_inventory = welcome.inventory
        if welcome.next_step > 1:
            welcome.remarks.updates_by_hand |= self.remarks.updates_by_hand
            welcome.remarks.stray_write = welcome.remarks.stray_write or self.remarks.stray_write
            self.recorder.remarks = welcome.remarks

    def send(self, message: object) -> None:
        """Send a message on this rank's connection."""
        assert self._channel is not None
        channel.send(self._channel, message)

    def tell(self, message: object) -> Any:
        """Send a message without being a rank. Return the answer, or None if the run is over."""
        return channel.tell(self._folder, message)

    def finish(self, at_limit: bool) -> None:
        """Send the final remarks. At the step limit, wait for the worker's permission to exit."""
        self.finished = True
        if self.order.run.graphs and not self.remarks.replays:
            text = f"Rank {self.recorder.rank} replayed no graph."
            self.remarks.gaps.append(Gap("idle graph", text))
        if torch.cuda.is_initialized():
            reserved = torch.cuda.memory_stats().get("reserved_bytes.all.peak", 0)
            self.remarks.share_of_gpu = reserved / torch.cuda.get_device_properties().total_memory
        self.send(Finished(self.recorder.finish(), self.inventory, at_limit))
        if at_limit and self._channel:
            _flush_output()
            with suppress(EOFError):
                self._channel.recv_bytes()

    def report(self, error: BaseException) -> None:
        """Send an exception to the worker as this run's failure."""
        raised = as_data(error, self.order.run, rank=self.rank)
        failure = replace(raised.failure, run=GRAPHED.name) if self.is_capturing else raised.failure
        if isinstance(failure, Exceptional):
            if _is_ours(error):
                text = (
                    f"The recorder raised {failure.exception}: {failure.message}. That is a fault "
                    "of gradcheck-harness, and not of the script."
                )
                failure = Unusable(rank=failure.rank, message=text)
            elif self.order.emulated and _NO_GPU.search(failure.message):
                failure = replace(failure, message=f"{failure.message.rstrip('.')}. {_STAY_ON_CPU}")
        self._fail(failure, raised.trace)

    def refuse(self, text: str) -> NoReturn:
        """End the run with a usage failure."""
        self.stop(Unusable(rank=self.rank, message=text), "")

    def stop(self, failure: Failure, trace: str) -> NoReturn:
        """End the run with a failure. It exits, since the script could catch an exception."""
        self._fail(failure, trace)
        os._exit(1)

    def lack(self, text: str) -> NoReturn:
        """Tell the worker that the case must be skipped for this reason, and exit."""
        self.send(Lacks(text))
        os._exit(1)

    def keeps(self, key: Key, any_step: bool = False) -> bool:
        """Return whether the worker wants this tensor's values, for the open step or the next.

        With `any_step`, return whether it wants them for any step at all.
        """
        request, step = self.order.request, self.recorder.step
        is_soon = step in request.whole or step + 1 in request.whole
        if not (request.whole if any_step else is_soon):
            return False
        is_needed = key.role != "start" or request.has_tolerance
        spellings = key[:3], (key.name + AT_END, key.kind, key.rank)
        return is_needed and (request.keys is None or any(s in request.keys for s in spellings))

    def _fail(self, failure: Failure, trace: str) -> None:
        self.finished = True
        _flush_output()
        with suppress(OSError):  # the run is over
            channel.send(self._channel or channel.connect(self._folder), Failed(failure, trace))

    def _deliver(self, step: Step) -> None:
        self.send((step._replace(whole=None), None if step.whole is None else Packed(step.whole)))


def _is_ours(error: BaseException) -> bool:
    """Return whether the recorder's own code is to blame for an exception.

    A `RuntimeError` never counts, since a GPU reports its errors at whichever call next waits.
    """
    frames = traceback.extract_tb(error.__traceback__)
    recording = any(frame.filename.endswith(_NEVER_CALL_THE_SCRIPT) for frame in frames)
    return recording and isinstance(error, Exception) and not isinstance(error, RuntimeError)


def _place_in_group() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return launched_rank(), number_in("WORLD_SIZE") or 1


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # the script may have closed or replaced it
            stream.flush()
