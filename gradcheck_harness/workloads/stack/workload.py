"""The `stack` workload, as the judge sees it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ...cases.case import Case
from ...devices.engine import Engine, MemoryWatch
from ...errors import Unsupported, UnsupportedMidway
from ...judge.exceptions import root_cause
from ...judge.recorder import Recorder, Request
from ...judge.results import CaseResult
from ...judge.workload import Workload
from ...sources.files import GraphSource
from . import fp8, own
from .arguments import graph_api
from .attention import AttentionChoice
from .capture import Examples
from .evidence import Observer, observer_for
from .loop import train
from .script import script
from .setup import Setup

_NO_ATTENTION = "No dot product attention backend is available"
_NO_GRAPHS: Any = None


class StackWorkload(Workload):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._device = engine.device.type
        self._attention = AttentionChoice() if self._device == "cuda" else None
        self._examples: dict[Case, Examples] = {}

    def train(self, case: Case, source: GraphSource, graphs: bool, recorder: Recorder) -> None:
        setup = Setup.of(case, self._device)
        with _lacks_as_unsupported(source, graphs):
            examples = self._examples_for(case, graphs)
            self._reset(setup)
            api, memory = _NO_GRAPHS, MemoryWatch()
            if graphs:
                api = graph_api(setup, source, self.engine.graph_function(source))
                if case.earlier_capture != "none":
                    # No reset follows: what this leaves behind in the process is the point.
                    memory = self.engine.memory_watch(trace_frees=False)
                    train(
                        setup, api, _Ignorer(), True, examples, 1, case.caches, memory, Observer()
                    )
                memory = self.engine.memory_watch(trace_frees=recorder.question == "frees")
            observer = observer_for(setup, recorder)
            train(
                setup,
                api,
                recorder,
                graphs,
                examples,
                case.steps,
                case.weight_cache,
                memory,
                observer,
            )
        recorder.remarks.stray_write = memory.stray_write()
        if self._attention and (chosen := self._attention.in_use()):
            recorder.remarks.kernels["attention"] = chosen

    def fingerprint(self, case: Case) -> str:
        return own.fingerprint(case.model)

    def warm_up(self) -> None:
        recorder = Recorder(0, Request(), lambda _: None)
        self._train_eagerly(Case(chunks=1, microbatches=1, layers=(1,)), recorder, {})
        recorder.finish()

    def reproducer(self, case: Case, source: GraphSource, result: CaseResult) -> str:
        setup = Setup.of(case, "cuda")
        return script(setup, graph_api(setup, source, self.engine.graph_function(source)), result)

    def _examples_for(self, case: Case, graphs: bool) -> Examples:
        """Return where an eager run leaves an own layer's inputs, which shape the samples."""
        twin = replace(case.eager_twin(), steps=1)
        if twin not in self._examples:
            self._examples = {twin: {}}
            if graphs and case.own_model:
                self._train_eagerly(twin, _Ignorer(), self._examples[twin])
        return self._examples[twin]

    def _train_eagerly(self, case: Case, recorder: Any, examples: Examples) -> None:
        """Train for one step."""
        self._reset(setup := Setup.of(case, self._device))
        cached = case.weight_cache
        train(setup, _NO_GRAPHS, recorder, False, examples, 1, cached, MemoryWatch(), Observer())

    def _reset(self, case: Setup) -> None:
        if not self._attention:
            return
        if case.dtype == "fp64" and not case.own_model:
            raise Unsupported("TE's kernels have no fp64")
        if case.quantized:
            fp8.require_recipe(case)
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
            text = f"this case cannot run {source.name}'s graph.py on the installed TE: {error}"
            raise skip(text) from None
        raise
