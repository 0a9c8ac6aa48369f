"""The values that the script reads back from tensors, to log them or to evaluate a model."""

import sys
import threading
import weakref
from array import array
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....core.gaps import Gap
from ....core.patches import patch
from ....core.results import AT_END, LOGGED
from ....judge.compare import wide
from ....record.digest import fetch_checksum
from ....record.exceptions import is_framework, is_harness
from ....record.live.compiler import is_tracing, uncompiled
from ....record.live.graphs import Graphs
from ....record.live.link import Link
from ....record.live.places import Place, frames
from ....record.live.tensors import has_values, local
from ....record.recorder import Key, Snapshot

_MOST_ELEMENTS = 64
_LARGE = " (large tensors)"
"""The suffix of the name under which a line's large tensors are kept, as checksums."""


class Reads:
    """Collects the values that each line of the script reads between two steps."""

    def __init__(self, link: Link, graphs: Graphs) -> None:
        self._link, self._graphs = link, graphs
        self._inside = threading.local()
        self.is_before_update: Callable[[], bool] = lambda: True
        """Tells whether a value that is read now comes before its step's update."""
        self.reset()
        patch("tensor reads", self._watching)

    def reset(self) -> None:
        """Forget all values, as a forked child must."""
        self._values: dict[str, array[float]] = {}
        self._early: dict[str, bool] = {}
        self._after_replay: set[str] = set()
        self._trainer = threading.get_ident()
        self._copied: Callable[[], object] = lambda: None

    def take(self, early: bool, suffix: str = "") -> Snapshot:
        """Return and forget the values that the early lines, or else the late lines, have read.

        An early line reads before its step's update, and a late line after it. The first run
        decides which kind each line is, so that both runs file a value under the same step.
        """
        link, self._trainer = self._link, threading.get_ident()
        kinds = self._early | (link.first_inventory or link.inventory).early_lines
        link.inventory.early_lines = kinds
        tensors = {}
        for line in [line for line in self._values if kinds[line] == early]:
            name, values = f"{LOGGED}{line}{suffix}", self._values.pop(line)
            tensors[Key(name, "output", link.rank, "logged")] = torch.tensor(
                values, dtype=torch.float64, device="cpu"
            )
            if line in self._after_replay:
                link.remarks.read_after_replay.setdefault(name, link.recorder.step)
        return Snapshot.take(tensors, lambda k: _LARGE not in k.name and link.keeps(k), False)

    def take_rest(self) -> list[Snapshot]:
        """Return what was read after the last update."""
        return [self.take(early=False), self.take(early=True, suffix=AT_END)]

    def _watching(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def read(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if getattr(self._inside, "read", False):  # One method may call another.
                return method(tensor, *args, **kwargs)
            self._inside.read = True
            try:
                result = method(tensor, *args, **kwargs)
                if self._is_wanted(tensor) and (line := _reading_line()):
                    self._note(line, tensor, result)
                return result
            finally:
                self._inside.read = False

        return uncompiled(read)

    def _is_wanted(self, tensor: Tensor) -> bool:
        graphs = self._graphs
        is_training = not (self._link.finished or graphs.in_callables or graphs.current)
        is_real = not is_tracing() and not torch._C._are_functorch_transforms_active()
        return is_training and is_real and has_values(tensor)

    def _note(self, line: str, tensor: Tensor, result: object) -> None:
        was_copied, self._copied = tensor is self._copied(), lambda: None
        if isinstance(result, Tensor):  # After `.cpu()`, `.numpy()` would count the values twice.
            self._copied = weakref.ref(result)
        if was_copied and not isinstance(result, Tensor):
            return None
        in_backward = torch._C._current_graph_task_id() != -1
        if threading.get_ident() != self._trainer and not in_backward:
            return self._note_other_thread(line, tensor)
        is_large = tensor.numel() > _MOST_ELEMENTS and not self._link.order.request.has_tolerance
        line += _LARGE if is_large else ""
        if line not in self._early:
            self._early[line] = self.is_before_update()
        if self._graphs.any_replayed:
            self._after_replay.add(line)
        is_number = isinstance(result, float) or (
            isinstance(result, int) and not tensor.is_floating_point()
        )
        numbers = [result] if is_number else _numbers(tensor, is_large)
        return self._values.setdefault(line, array("d")).extend(numbers)  # type: ignore[arg-type]

    def _note_other_thread(self, line: str, tensor: Tensor) -> None:
        """Report a gap for an output that another thread reads, since its step is unknown.

        A host tensor that such a thread reads is usually input, and is ignored.
        """
        is_output = tensor.is_cuda or (self._link.order.emulated and not tensor.dim())
        text = f"The values read at {line} were not compared, since another thread reads them."
        if is_output and self._graphs.any_replayed:
            self._link.remarks.add_gap_once(Gap("unpaired values", text))


def _numbers(tensor: Tensor, as_checksum: bool) -> list[float]:
    """Return the tensor's values, or the two halves of its checksum."""
    with torch.no_grad(), torch._C._DisableAutocast():
        if as_checksum:
            return list(divmod(fetch_checksum(local(tensor)), 2**32))
        return wide(local(tensor).resolve_conj().resolve_neg()).tolist()


def _reading_line() -> str | None:
    """Return the script's line that is reading, or None if torch or a data loader is reading."""
    line, is_caller = None, True
    for frame in frames(sys._getframe(1)):
        origin = _origin(frame.f_code.co_filename)
        if origin == "loader" or (is_caller and origin == "torch"):
            return None
        is_caller &= origin == "wrapper"
        if origin == "script" and line is None:
            line = str(Place.of(frame))
    return line


@cache
def _origin(file: str) -> str:
    """Classify a file as `wrapper` (of the call), `torch`, `loader`, `library` or `script`."""
    if is_harness(file):
        return "wrapper" if Path(file).name in ("reads.py", "compiler.py") else "torch"
    if not is_framework(file):
        return "library" if "/numpy/" in file else "script"
    if file.endswith("/torch/_dynamo/eval_frame.py"):
        return "wrapper"
    if "/torch/utils/data/" in file:
        return "loader"
    is_torch = "/torch/" in file or "/transformer_engine/" in file or file.startswith("<eval")
    return "torch" if is_torch and "/tensorboard/" not in file else "library"
