"""The `megatron` workload, as the judge sees it."""

import hashlib
from collections.abc import Generator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ...cases.case import Case
from ...cases.launch import Launch
from ...errors import UsageError
from ...failure import Run
from ...judge.recorder import Request
from ...judge.recording import Recording
from ...judge.trial import Progress
from ...judge.workload import Program
from ...sources.files import GraphSource
from ..script.messages import Order
from ..script.runs import Running, Runs, recordings
from .launcher import become_launcher


class MegatronWorkload(Program):
    def begin(self, source: GraphSource | None) -> None:
        self._runs, self._source = Runs(), source

    def record(
        self, case: Case, launch: Launch, run: Run, request: Request, progress: Progress
    ) -> Recording:
        [recording] = recordings(self._running(case, launch, run, request, progress))
        return recording

    def record_both(
        self, case: Case, launch: Launch, request: Request, progress: Progress
    ) -> Generator[Recording, None, None]:
        if not launch.has_room_for_both:
            return super().record_both(case, launch, request, progress)
        return recordings(
            self._running(case, launch, "eager", request, lambda *_: None),
            self._running(case, launch, "graphed", request, progress),
        )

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
