"""Running a script under the recorder."""

import atexit
import os
import pickle
import sys
import traceback
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from ...core.failure import Failure, NoGradient, Unusable, WrongNumbers
from ...core.gaps import Gap
from ...core.launch import Launch
from ...core.limits import MAX_SCRIPT_BYTES, MAX_STEPS
from ...core.reference import Run
from ...core.results import CaseResult
from ...core.wording import some_of
from ...core.workload import failed
from ...judge.compare import Difference
from ...judge.origin.locate import Located
from ...judge.trainer import Ask, Assignment, PlannedRun
from ...process.command.forked import as_new_python
from ...process.command.methods import best_method
from ...process.command.runs import Retry, Running, Runs
from ...process.command.started import Become, Caches, HeadStart
from ...process.command.trainer import CommandTrainer
from ...record.exceptions import Raised
from ...record.live.messages import ByHand, Order
from ...record.recorder import Request, Step
from ...record.recording import Recording
from . import startup
from .case import GRAPHS_OFF, ScriptCase
from .causes import missing_wait, with_proved_mistake, with_scheduler
from .command import ScriptCommand, take_first_run
from .two_commands.comparison import CommandComparison

_BUSY_CORES = 2  # One runs the script, and one compares what it records.
_NO_DETERMINISTIC_KERNEL = "does not have a deterministic implementation"
_LENIENT = "An operation of the script has no deterministic kernel, so torch was told only to warn."


def _command_of(case: ScriptCase, launch: Launch) -> ScriptCommand:
    return ScriptCommand.of(case, launch.environment, len(launch.gpus))


def _call(case: ScriptCase, launch: Launch, graphs: bool, folder: Path, caches: Caches) -> NoReturn:
    """Call the user's pickled function as if it were a script, and exit."""
    function = launch.function
    assert function is not None
    as_new_python(_command_of(case, launch).variables(folder, caches))
    sys.argv = ["verify_training"]
    startup.start()
    code = 0
    try:
        train = pickle.loads(function.pickled)
        train(graphs) if function.takes_graphs else train()
    except SystemExit as end:
        code = end.code if isinstance(end.code, int) else int(end.code is not None)
    except BaseException as error:
        traceback.print_exc()
        code, sys.last_value = 1, error
    sys.stdout.flush()
    atexit._run_exitfuncs()
    os._exit(code)


def _has_two_commands(case: ScriptCase, launch: Launch) -> bool:
    return bool(case.eager_command or (launch.function and launch.function.takes_graphs))


def _reference_of(case: ScriptCase, launch: Launch, eager: Recording) -> str:
    """Return the end of the sentence that says what the graphed run was compared with."""
    if _has_two_commands(case, launch):
        return "your function with `graphs=False`." if launch.function else "your --eager command."
    if places := sorted({place for rank in eager.remarks for place in rank.rerun_places}):
        more = "A function of `graphs: bool`" if launch.function else "--eager"
        return (
            f"the same script, with the code captured at {some_of(places)} run again in Python at "
            f"each replay. {more} would also compare the code that runs only when graphs are on."
        )
    return "the same script, with its graphs turned off."


@dataclass
class _Learned:
    """What earlier runs of one case have shown about how the script must be recorded."""

    strict_kernels: bool = True
    eager_restarts: set[int] = field(default_factory=set)
    undone_steps: int = 0
    by_hand: ByHand = "without an optimizer"
    has_graphed_run: bool = False


class ScriptTrainer(CommandTrainer[ScriptCase]):
    """Runs a script, and restarts a run that shows that the recorder needs other settings."""

    questions = frozenset(("shares", "mistakes", "draws", "settings", "unwritten", "waits"))

    def begin(self, case: ScriptCase, assignment: Assignment) -> None:
        super().begin(case, assignment)
        self._learned, self._reference = _Learned(), ""
        self._advice = ""
        self._two_commands = _has_two_commands(case, assignment.launch)
        self.runs = Runs("none" if assignment.launch.in_place else best_method())
        self.runs.hold(take_first_run())
        self._case = case

    def can_overlap_runs(self) -> bool:
        """Two runs may train at once after each has been seen to leave room for the other."""
        launch, runs = self.assignment.launch, self.runs
        is_known = self._learned.has_graphed_run and not runs.needs_the_machine
        has_cores = len(os.sched_getaffinity(0)) >= 2 * _BUSY_CORES
        may_start = all(map(self._may_start_early, (self._case, self._case.without_graphs())))
        return is_known and has_cores and may_start and not launch.function

    def running(self, planned: PlannedRun, assignment: Assignment) -> Running:
        case, run, request = planned
        learned = self._learned
        try:
            recording = yield from self._running(case, run, request, assignment)
        except Raised as raised:
            if not learned.strict_kernels or _NO_DETERMINISTIC_KERNEL not in str(raised.failure):
                raise
            learned.strict_kernels = False
            raise Retry from None
        learned.has_graphed_run |= run.graphs
        if not run.graphs and not run.is_repeat:
            if self._learn_who_updates(recording):
                raise Retry
            reference = _reference_of(case, assignment.launch, recording)
            self._reference = f"The reference is {reference}"
        recording.remarks[0].notes += self._notes()
        if not case.steps and len(recording.steps) == MAX_STEPS:
            text = f"The script was ended at the limit of {MAX_STEPS:,} steps."
            recording.remarks[0].gaps.append(Gap("step limit", text))
        return recording

    def why_worthless(
        self, reference: Recording, graphed: Recording, first: Difference | None
    ) -> Failure | None:
        """Also fail equal runs in which a graph's parameters never learn."""
        for rank, remarks in enumerate(reference.remarks if first is None else ()):
            if names := list(remarks.untrained):
                line = remarks.untrained[names[0]]
                return NoGradient(
                    rank=rank, place=line.place, source_line=line.text, parameters=some_of(names)
                )
        return super().why_worthless(reference, graphed, first)

    def explain(
        self, failure: WrongNumbers, reference: Recording, graphed: Recording, first: Difference
    ) -> WrongNumbers:
        self._captured_scheduler = graphed.remarks[failure.rank].captured_scheduler
        return replace(failure, is_of_te_graphs=graphed.remarks[failure.rank].calls_te)

    def with_cause(self, result: CaseResult, failure: WrongNumbers, found: Located) -> CaseResult:
        return failed(
            result, with_proved_mistake(failure, with_scheduler(found, self._captured_scheduler))
        )

    def reconsider(
        self, result: CaseResult, runs: tuple[Recording, Recording], ask: Ask
    ) -> Failure | None:
        """Look for a missing wait, and for a line that makes two commands different trainings."""
        if self.assignment.launch.gpus and (waiting := missing_wait(result, runs, ask)):
            return waiting
        if not self._two_commands:
            return None
        comparison = CommandComparison(result, runs, ask)
        failure = comparison.better_failure()
        self._advice = comparison.advice
        return failure

    def finish(self, result: CaseResult) -> CaseResult:
        """End any unused run, and name the reference of a failure. A pass has it in its notes."""
        self.runs.hold(None)
        sentences = result.reason, self._reference if result.status == "fail" else "", self._advice
        return super().finish(replace(result, reason=" ".join(filter(None, sentences))))

    def _learn_who_updates(self, eager: Recording) -> bool:
        """Decide whether later runs watch for weight updates that no optimizer makes.

        Return whether the eager run must be repeated. It must if the script made an optimizer but
        never stepped it, and such updates were not being watched.
        """
        learned = self._learned
        if not eager.steps and eager.remarks[0].optimizer_unused:
            is_new = learned.by_hand == "without an optimizer"
            learned.by_hand = "until an optimizer steps"
            return is_new
        if not any(remarks.updates_by_hand for remarks in eager.remarks):
            learned.by_hand = "never"
        return False

    def _notes(self) -> list[str]:
        undone = self._learned.undone_steps
        notes = {
            self._reference: True,
            _LENIENT: not self._learned.strict_kernels,
            f"The graphed run undoes {undone} warm-up steps, so they were left out.": undone,
        }
        return [note for note, holds in notes.items() if holds]

    def _running(
        self, case: ScriptCase, run: Run, request: Request, assignment: Assignment
    ) -> Running:
        learned, launch = self._learned, assignment.launch
        order = Order(
            GRAPHS_OFF if request.graphs_off else run,
            request,
            emulated=not launch.gpus,
            two_commands=self._two_commands and not request.graphs_off,
            strict_kernels=learned.strict_kernels,
            undone_steps=learned.undone_steps if run.graphs else 0,
            by_hand=learned.by_hand,
        )
        become: Become = _command_of(case, launch)
        if launch.function:
            become = partial(_call, case, launch, run.graphs)
        see, start_next = _Inspector(learned, order).see, partial(self._start_next, run, request)
        return self.runs.running(become, order, assignment, see, start_next)

    def _may_start_early(self, case: ScriptCase) -> bool:
        """Return whether a run may start during another. Only an overlay hides their new files."""
        launch, runs = self.assignment.launch, self.runs
        command = _command_of(case, launch)
        return runs.may_overlap and runs.method == "overlay" and command.is_plain_python

    def _start_next(self, current: Run, request: Request) -> None:
        """Give a head start to the run that is likely to follow the current one.

        A graphed run follows each eager run. An eager run follows only a graphed run that differs,
        so that head start is usually wasted, and is given only if a core is idle.
        """
        launch, runs = self.assignment.launch, self.runs
        case = self._case.without_graphs() if current.graphs else self._case
        command = _command_of(case, launch)
        is_worthwhile = not current.graphs or len(os.sched_getaffinity(0)) > _BUSY_CORES
        if request.probing and self.can_overlap_runs():  # Its partner has already started.
            return
        if is_worthwhile and self._may_start_early(case) and not launch.function:
            started = runs.start(command, launch.environment)
            runs.hold(HeadStart(started, command, "overlay", overlaps=True))


class _Inspector:
    """Watches the steps as they arrive, and stops a run that is too large or must be restarted."""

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
            raise Raised(Unusable(message=text), "")
        start = [digest for key, digest in step.digests.items() if key.role == "start"]
        if step.rank == 0 and start and len(self._starts) == step.number - 1:
            self._starts.append(start)
            if self._starts[1:] and start == self._starts[0] != self._starts[-2]:
                self._restarted(step.number - 1)

    def _restarted(self, after: int) -> None:
        """Handle weights that are back at their initial values after step `after`.

        A script may warm up with real steps and then restore its weights. If only the graphed run
        does so, that run is restarted with the warm-up steps left out.
        """
        learned = self._learned
        if not self._order.run.graphs:
            learned.eager_restarts.add(after)
        elif after not in learned.eager_restarts and not learned.undone_steps:
            learned.undone_steps = after
            raise Retry
