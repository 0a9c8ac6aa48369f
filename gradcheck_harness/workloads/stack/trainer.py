"""Training a stack in the worker."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from ...core.case import flag_name
from ...core.errors import Unsupported, UnsupportedMidway
from ...core.failure import NoReplay, NotEmulated, WrongNumbers
from ...core.gaps import Gap
from ...core.limits import STEPS_IN_MEMORY, TIMED_STEPS
from ...core.reference import Run
from ...core.results import CaseResult
from ...core.workload import failed
from ...devices.engine import Engine, MemoryWatch
from ...devices.recipes import require_recipe
from ...judge.compare import Difference
from ...judge.origin.locate import Located
from ...judge.trainer import Assignment, Trainer
from ...record.exceptions import as_data, root_cause
from ...record.probes.events import Depth, Probing
from ...record.recorder import Recorder, Request, Step
from ...record.recording import Recording
from ...sources.files import GraphSource
from .case import StackCase
from .probing import StackProbes
from .reproducer import script
from .training import fp8, own
from .training.arguments import graph_api
from .training.attention import AttentionChoice
from .training.capture import Examples
from .training.evidence import evidence_for
from .training.loop import TrainingRun
from .training.observer import Observer, Observers
from .training.proof import Replays, Risks
from .training.setup import Setup

_NO_ATTENTION = "No dot product attention backend is available"
_FROZEN_PYTHON = ("frozen number", "frozen branch", "host draw")
_NO_GRAPHS: Any = None


class StackTrainer(Trainer[StackCase]):
    """Trains a stack in the worker itself.

    The same case gives the same numbers, whatever ran before and whatever the recorder keeps or
    asks. Fewer steps give the first steps of more. tests/workloads/stack/test_conformance.py holds
    it to that.
    """

    questions = frozenset(("shares", "overwrites", "frees"))

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._device = engine.device.type
        self._attention = AttentionChoice() if self._device == "cuda" else None
        self._examples: dict[StackCase, Examples] = {}
        self._last_reference: dict[StackCase, Recording] = {}
        """The latest eager run, which the next case may share."""

    def begin(self, case: StackCase, assignment: Assignment) -> None:
        super().begin(case, assignment)
        self._has_own_model = case.own_model

    def first_request(self, case: StackCase) -> Request:
        """A short case keeps its tensors, which spares it a second pair of runs."""
        is_short = case.steps <= STEPS_IN_MEMORY
        return Request(range(1, case.steps + 1)) if is_short else super().first_request(case)

    def record(self, case: StackCase, run: Run, request: Request) -> Recording:
        if run.graphs or run.is_repeat:
            return self._record(replace(case, steps=request.last_step or case.steps), run, request)
        if case not in self._last_reference:
            self._last_reference.clear()  # This frees its memory before the next is made.
            self._last_reference[case] = self._record(case, run, request)
        return self._last_reference[case]

    def probe_depths(self, case: StackCase, first: Difference) -> Sequence[Depth]:
        """Operations give lines, which matter only in the user's own layers or their own TE.

        A search needs no origin, except where it decides the symptom.
        """
        if self.assignment.launch.brief and not (case.own_model and first.row.kind == "output"):
            return ()
        has_own_lines = case.own_model or self.assignment.source.is_whole
        return ("operations", "modules") if has_own_lines else ("modules",)

    def with_cause(self, result: CaseResult, failure: WrongNumbers, found: Located) -> CaseResult:
        """Diagnose a wrong output that comes from a graph freezing the user's own Python."""
        first = result.wrong[0]
        if not self._has_own_model or first.kind != "output" or found.mistake not in _FROZEN_PYTHON:
            return failed(result, failure)
        frozen = first._replace(diagnosis="Python state or control flow was frozen at capture")
        rows = [frozen if row is first else row for row in result.differences]
        failure = replace(
            failure, tensor_kind="output", symptom="frozen Python", tensor=first.tensor
        )
        return failed(replace(result, differences=rows), failure)

    def rounding_unit(self, case: StackCase) -> float:
        return torch.finfo(Setup.of(case, self._device).torch_dtype).eps

    def why_other_training(
        self, reference: Recording, graphed: Recording, first: Difference
    ) -> None:
        """Raise `Unsupported` if TE chose other kernels for the capture than for the eager run."""
        theirs = graphed.remarks[0].kernels
        for axis, chosen in reference.remarks[0].kernels.items():
            if theirs.get(axis, chosen) != chosen:
                raise Unsupported(
                    f"TE chose {chosen} {axis} eagerly and {theirs[axis]} during capture, which "
                    f"round differently; set {flag_name(axis)}"
                )

    def _record(self, case: StackCase, run: Run, request: Request) -> Recording:
        def receive(step: Step) -> None:
            recording.receive(step)
            if step.number % TIMED_STEPS == 0:
                self.assignment.progress(run, step.number)

        recording, source = Recording(), self.assignment.source
        recorder = Recorder(0, request, receive)
        self.assignment.progress(run, 0)
        try:
            self._train_case(case, source, run.graphs, recorder, request.probing)
            recording.remarks = [recorder.finish()]
        except (Exception, SystemExit) as error:
            if isinstance(cause := root_cause(error), Unsupported):
                raise cause from None
            raise as_data(error, run, source.origin) from None
        return recording

    def _train_case(
        self,
        case: StackCase,
        source: GraphSource,
        graphs: bool,
        recorder: Recorder,
        probing: Probing | None,
    ) -> None:
        setup = Setup.of(case, self._device)
        with _lacks_as_unsupported(source, graphs):
            examples = self._examples_for(case, graphs)
            self._reset(setup)
            api, memory = _NO_GRAPHS, MemoryWatch()
            proof: Observer | None = Risks(setup, self.engine, recorder) if case.own_model else None
            if graphs:
                api = graph_api(setup, source, self.engine.graph_function(source))
                if case.earlier_capture != "none":
                    # No reset follows: what this leaves behind in the process is the point.
                    watch = self.engine.memory_watch(trace_frees=False)
                    self._train(
                        setup,
                        api,
                        _Ignorer(),
                        examples,
                        case.last_capture,
                        case.caches,
                        watch,
                        None,
                    )
                    del watch
                memory = self.engine.memory_watch(trace_frees=recorder.question == "frees")
                proof = Replays(setup, self.engine.replays, recorder.remarks)
            probes = StackProbes(setup, self.engine, recorder, probing) if probing else None
            observer = Observers(proof, evidence_for(setup, recorder), probes)
            with probes.installed() if probes else nullcontext():
                doubts = self._train(
                    setup, api, recorder, examples, case.steps, case.weight_cache, memory, observer
                )
        recorder.remarks.gaps += [Gap("emulation", doubt) for doubt in doubts]
        recorder.remarks.stray_write = memory.stray_write()
        if self._attention and (chosen := self._attention.in_use()):
            recorder.remarks.kernels["attention"] = chosen

    def fingerprint(self, case: StackCase) -> str:
        return own.fingerprint(case.model)

    def warm_up(self) -> None:
        recorder = Recorder(0, Request(), lambda _: None)
        self._train_eagerly(StackCase(chunks=1, microbatches=1, layers=(1,)), recorder, {})
        recorder.finish()

    def reproducer(self, case: StackCase, source: GraphSource, result: CaseResult) -> str | None:
        if isinstance(result.failure, NoReplay | NotEmulated):
            return None  # its numbers would agree
        setup = Setup.of(case.with_source("installed") if source.is_whole else case, "cuda")
        return script(setup, graph_api(setup, source, self.engine.graph_function(source)), result)

    def _examples_for(self, case: StackCase, graphs: bool) -> Examples:
        """Return where an eager run leaves an own layer's inputs, which shape the samples."""
        twin = replace(case.eager_twin(), steps=1)
        if twin not in self._examples:
            self._examples = {twin: {}}
            if graphs and case.own_model:
                self._train_eagerly(twin, _Ignorer(), self._examples[twin])
        return self._examples[twin]

    def _train_eagerly(self, case: StackCase, recorder: Any, examples: Examples) -> None:
        """Train for one step."""
        self._reset(setup := Setup.of(case, self._device))
        self._train(
            setup, _NO_GRAPHS, recorder, examples, 1, case.weight_cache, MemoryWatch(), None
        )

    def _train(
        self,
        case: Setup,
        api: Any,
        recorder: Any,
        examples: Examples,
        steps: int,
        cached: bool,
        memory: MemoryWatch,
        observer: Observer | None,
    ) -> list[str]:
        """Run the training loop, and return what the engine could not check in the user's code."""
        graphs = api is not _NO_GRAPHS
        with (
            self.engine.running_own_code(case.seed) if case.own_model else nullcontext([]) as doubts
        ):
            TrainingRun(
                case, api, recorder, graphs, examples, steps, cached, memory, observer or Observer()
            ).train()
        return doubts

    def _reset(self, case: Setup) -> None:
        self.engine.forget_tracker()
        if not self._attention:
            return
        if case.dtype == "fp64" and not case.own_model:
            raise Unsupported("TE's kernels have no fp64")
        if case.quantized:
            require_recipe(case.recipe)
        fp8.reset_fp8()
        self._attention.reset(case.attention)


class _Ignorer:
    """The recorder of a run that is not compared."""

    def add(self, *_: Any, **__: Any) -> None: ...

    def end_step(self) -> None: ...


@contextmanager
def _lacks_as_unsupported(source: GraphSource, graphs: bool) -> Iterator[None]:
    """Turn an exception that only says what the release or the device lacks into a skip."""
    try:
        yield
    except Exception as raised:
        error, skip = root_cause(raised), UnsupportedMidway if graphs else Unsupported
        if _NO_ATTENTION in str(error):
            raise skip(
                "TE offers no such attention back end for this case on this machine"
            ) from None
        if isinstance(error, AttributeError):
            owner = getattr(error.obj, "__module__", "")
        else:
            owner = error.name if isinstance(error, ImportError) else ""
        if source.is_release and str(owner).startswith("transformer_engine"):
            raise skip(
                f"this case cannot run {source.name}'s graph.py on the installed TE: {error}"
            ) from None
        raise
