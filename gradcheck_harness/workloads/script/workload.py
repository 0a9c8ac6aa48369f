"""The `script` workload, as the judge sees it."""

import pickle
import tempfile
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import IO

from ...cases.case import Case
from ...cases.launch import Launch
from ...cases.limits import MAX_SCRIPT_BYTES, MAX_STEPS
from ...devices.engine import Engine
from ...failure import Failure, Run
from ...judge.exceptions import Raised
from ...judge.recorder import Request, Step
from ...judge.recording import Recording
from ...judge.trial import Progress
from ...judge.workload import Program
from . import messages, start
from .guardian import Guardian
from .listener import Listener
from .messages import Names, Order

_TAIL_BYTES = 4000
_NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"
_LENIENT = "An operation of the script has no deterministic kernel, so torch was told only to warn."


@dataclass
class _Learned:
    """What earlier runs of one case have shown."""

    runs: int = 0
    names: dict[int, Names] = field(default_factory=dict)
    strict_kernels: bool = True
    eager_restarts: set[int] = field(default_factory=set)
    undone_steps: int = 0


class _Again(Exception):
    """The run must start over, with what it has shown."""


class ScriptWorkload(Program):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._learned = _Learned()

    def begin(self) -> None:
        self._learned = _Learned()

    def record(
        self, case: Case, launch: Launch, run: Run, request: Request, progress: Progress
    ) -> Recording:
        learned = self._learned
        try:
            recording = self._record(case, launch, run, request, progress)
        except _Again:
            return self.record(case, launch, run, request, progress)
        except Raised as raised:
            if not learned.strict_kernels or _NO_DETERMINISTIC_KERNEL not in raised.failure.text:
                raise
            learned.strict_kernels = False
            return self.record(case, launch, run, request, progress)
        recording.remarks[0].notes += self._notes(case, recording)
        return recording

    def _notes(self, case: Case, recording: Recording) -> list[str]:
        undone = self._learned.undone_steps
        notes = {
            _LENIENT: not self._learned.strict_kernels,
            f"The graphed run takes back {undone} warm-up steps, so they were left out.": undone,
            f"It was ended at the limit of {MAX_STEPS:,} steps.": (
                not case.steps and len(recording.steps) == MAX_STEPS
            ),
        }
        return [note for note, holds in notes.items() if holds]

    def _record(
        self, case: Case, launch: Launch, run: Run, request: Request, progress: Progress
    ) -> Recording:
        learned, graphs = self._learned, run == "graphed"
        learned.runs += 1
        order = Order(
            run,
            request,
            emulated=not launch.gpus,
            two_commands=bool(case.eager_command or launch.function),
            strict_kernels=learned.strict_kernels,
            undone_steps=learned.undone_steps * graphs,
        )
        progress(run, 0)
        with ExitStack() as stack:
            log = stack.enter_context(_open_log(launch, f"{learned.runs}-{run}"))
            folder = Path(tempfile.mkdtemp(prefix="gradcheck-"))
            (folder / messages.ORDER).write_bytes(pickle.dumps(order))
            inspector = _Inspector(learned, order)
            listener = Listener(folder, learned.names, inspector.see, partial(progress, run))
            stack.enter_context(closing(listener))
            become = partial(start.become, case, launch, graphs, folder, listener.close)
            with closing(Guardian(become, log.fileno(), folder)) as guardian:
                failure = listener.listen(guardian, launch.timeout)
            listener.recording.output = _tail(log)
        if failure:
            # After a rank's traceback, its launcher prints a long report of its own.
            trace = listener.traces.get(failure.rank) if listener.world_size > 1 else None
            output = trace or listener.recording.output
            raise Raised(replace(failure, run=run), output, listener.world_size)
        return listener.recording


class _Inspector:
    """Looks at steps as they come, for a reason not to let the run go on."""

    def __init__(self, learned: _Learned, order: Order) -> None:
        self._learned, self._order = learned, order
        self._starts: list[object] = []
        self._bytes = 0

    def see(self, step: Step) -> None:
        self._bytes += sum(t.nbytes for t in (step.whole or {}).values() if t is not None)
        if self._bytes > MAX_SCRIPT_BYTES:
            text = (
                f"A tolerance keeps every tensor, and by step {step.number} those are over the "
                f"limit of {MAX_SCRIPT_BYTES >> 30} GiB. Lower --steps, or compare exactly."
            )
            raise Raised(Failure("usage", text=text), "")
        start = [digest for key, digest in step.digests.items() if key.role == "start"]
        if step.rank == 0 and start and len(self._starts) == step.number - 1:
            self._starts.append(start)
            if self._starts[1:] and start == self._starts[0] != self._starts[-2]:
                self._restarted(step.number - 1)

    def _restarted(self, after: int) -> None:
        """A script may warm up with real steps, and then restore its weights."""
        learned = self._learned
        if self._order.run != "graphed":
            learned.eager_restarts.add(after)
        elif after not in learned.eager_restarts and not learned.undone_steps:
            learned.undone_steps = after
            raise _Again


def _open_log(launch: Launch, name: str) -> IO[bytes]:
    if launch.logs is None:
        return tempfile.TemporaryFile("a+b")
    launch.logs.mkdir(parents=True, exist_ok=True)
    return (launch.logs / f"{name.replace(' ', '-')}.log").open("a+b")


def _tail(log: IO[bytes]) -> str:
    log.seek(start_at := max(0, log.seek(0, 2) - _TAIL_BYTES))
    text = log.read().decode(errors="replace").partition("\nExtension modules:")[0]
    return text.partition("\n")[2] if start_at else text
