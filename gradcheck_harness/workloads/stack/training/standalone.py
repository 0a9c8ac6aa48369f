"""A reproducer's main program, and its substitutes for the harness's recorder and judge.

This code never runs as it is: it runs only as part of an excerpt.
"""

import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ....devices.cuda import swap_in
from ....devices.engine import POISON
from ....devices.freed_memory import claim_free_memory, poison
from ....record.recorder import dense
from ....sources.files import SWAPPED_FILE
from .arguments import GraphApi
from .capture import Examples
from .fp8 import reset_fp8
from .loop import TrainingRun
from .observer import Observer
from .setup import Setup


class TensorLog(list):  # type: ignore[type-arg]
    """A recorder that keeps a copy of each tensor, under the key (step, kind, name)."""

    step = 1

    def add(self, name: str, kind: str, value: Tensor | None, *_: Any, **__: Any) -> None:
        """Keep a copy of the tensor."""
        self.append(((self.step, kind, name), None if value is None else value.detach().clone()))

    def end_step(self) -> None:
        """Start the next step."""
        self.step += 1


class ClaimedMemory:
    """Fills the memory that is free after capture with a known byte, to expose writes to it."""

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Poison free memory after capture. Keep the cache, or replay may hit unmapped memory."""
        vars(torch.cuda)["empty_cache"] = lambda: None
        yield
        self.claimed = claim_free_memory()
        poison(self.claimed)


def graph_under_test() -> Any:
    """Load make_graphed_callables from the file beside this script."""
    path = Path(__file__).with_name(SWAPPED_FILE)
    return swap_in(compile(path.read_bytes(), path, "exec"))["make_graphed_callables"]


def installed() -> Any:
    """Return the installed TE's make_graphed_callables."""
    import transformer_engine.pytorch as te

    return te.make_graphed_callables


def load_file(path: str) -> dict[str, Any]:
    """Run a Python file, and return its globals."""
    sys.path.insert(0, str(Path(path).parent))
    return runpy.run_path(path)


def relative_error(expected: Tensor | None, actual: Tensor | None) -> float:
    """Return the relative L2 error, or 1 if only one tensor is missing."""
    if expected is None or actual is None or torch.equal(expected, actual):
        return float((expected is None) != (actual is None))
    wide = expected.to(torch.complex128)
    return float((actual.to(wide.dtype) - wide).norm() / wide.norm())


def main(case: Setup, api: GraphApi, observer: Observer) -> None:
    """Train eagerly and with graphs, print the tensors that differ, and exit 1 if there are any."""
    eager, graphed = TensorLog(), TensorLog()
    examples: Examples = {}
    memory: Any = ClaimedMemory()
    TrainingRun(
        case, api, eager, False, examples, case.steps, case.weight_cache, memory, observer
    ).train()
    if case.quantized:
        reset_fp8()
    if case.earlier_capture != "none":
        TrainingRun(
            case, api, TensorLog(), True, examples, case.last_capture, case.caches, memory, observer
        ).train()
    TrainingRun(
        case, api, graphed, True, examples, case.steps, case.weight_cache, memory, observer
    ).train()
    if damaged := int((torch.cat(memory.claimed) != POISON).sum()):
        raise SystemExit(f"replay wrote to freed memory: {damaged} bytes of later tensors")
    if case.own_model:
        for recorded in (eager, graphed):
            recorded[:] = [(key, None if t is None else dense(t)) for key, t in recorded]
    expected, wrong = dict(reversed(eager)), 0  # A tensor's first record is the reference.
    for key, value in graphed + [(key, None) for key in expected.keys() - dict(graphed).keys()]:
        if not (error := relative_error(expected.get(key), value)) <= case.tolerance:
            wrong += 1
            print("step {}: {} {}: relative error {:.3g}".format(*key, error))
    print(f"{wrong} of {len(graphed)} tensors differ between eager and graphed training")
    raise SystemExit(1 if wrong else 0)
