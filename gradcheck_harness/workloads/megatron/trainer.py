"""The `megatron` workload, as the judge sees it."""

import hashlib
from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ...core.case import Case
from ...core.errors import UsageError
from ...core.failure import Run
from ...core.launch import Launch
from ...core.results import CaseResult
from ...devices.engine import Engine
from ...judge.trainer import Program
from ...judge.trial import Progress
from ...process.command.methods import best_method
from ...process.command.runs import Retry, Running, Runs, recordings
from ...record.live.messages import Order
from ...record.recorder import Request
from ...record.recording import Recording
from ...sources.files import GraphSource
from .running.launcher import become_launcher


class MegatronWorkload(Program):
    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._runs = Runs()

    def begin(self, case: Case, launch: Launch, source: GraphSource | None) -> None:
        """Our own entry writes nothing. The user's may, and so its runs are protected."""
        self._runs, self._source = Runs(), source
        if case.entry:
            # A checkout compiles its dataset helper there, once for all runs.
            helper = Path(case.entry).resolve().parent / "megatron/core/datasets"
            built = {"megatron": str(helper)} if (helper / "Makefile").exists() else {}
            self._runs = Runs(best_method(), built)

    def with_files(self, result: CaseResult) -> CaseResult:
        return result if self._runs.method == "none" else self._runs.with_files(result)

    def record(
        self, case: Case, launch: Launch, run: Run, request: Request, progress: Progress
    ) -> Recording:
        try:
            [recording] = recordings(self._running(case, launch, run, request, progress))
        except Retry:
            return self.record(case, launch, run, request, progress)
        return recording

    def record_both(
        self, case: Case, launch: Launch, request: Request, progress: Progress
    ) -> Generator[Recording, None, None]:
        # Without an overlay, each run would see the other's new files.
        if not launch.has_room_for_both or self._runs.method not in ("none", "overlay"):
            return super().record_both(case, launch, request, progress)
        return self._side_by_side(case, launch, request, progress)

    def _side_by_side(
        self, case: Case, launch: Launch, request: Request, progress: Progress
    ) -> Generator[Recording, None, None]:
        left: list[Run] = ["eager", "graphed"]
        both = recordings(
            self._running(case, launch, "eager", request, lambda *_: None),
            self._running(case, launch, "graphed", request, progress),
        )
        with suppress(Retry), closing(both):
            for recording in both:
                left.pop(0)
                yield recording
        for run in left:
            yield self.record(case, launch, run, request, progress)

    def _running(
        self, case: Case, launch: Launch, run: Run, request: Request, progress: Progress
    ) -> Running:
        order = Order(run, request, emulated=not launch.gpus, two_commands=True)
        become = partial(become_launcher, case, self._source, order, launch)
        return self._runs.running(become, order, launch, progress)

    def fingerprint(self, case: Case) -> str:
        if case.entry:
            try:
                return hashlib.sha256(Path(case.entry).read_bytes()).hexdigest()
            except OSError as error:
                raise UsageError(
                    f"cannot read the entry {case.entry}: {error.strerror}. Check the path."
                ) from None
        if self.engine.device.type == "cuda" and not find_spec("megatron"):
            raise UsageError(
                "Megatron is not installed. Run `pip install 'gradcheck-harness[megatron]'` on "
                "Python 3.12, or give a checkout's pretrain_gpt.py as --entry."
            )
        return ""
