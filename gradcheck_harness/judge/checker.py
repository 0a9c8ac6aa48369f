"""The verdict on one case, of any workload."""

import gc
import time
from dataclasses import replace
from pathlib import Path

from ..core.case import Case
from ..core.errors import DISK_FULL, Unsupported, UnsupportedMidway, no_space
from ..core.failure import Failure
from ..core.ids import case_id
from ..core.launch import Launch
from ..core.redaction import redacted
from ..core.results import CaseResult
from ..core.rules import conflict, why_gpu
from ..record.exceptions import Raised
from ..sources.files import GraphSource
from ..sources.surroundings import file_needed
from .loop_trial import EagerRuns, LoopTrial, RunRanks
from .program_trial import ProgramTrial
from .trainer import Loop, Program, Workload
from .trial import Progress, Trial
from .wording import failed


class Checker:
    """Checks cases one after another in this process."""

    def __init__(self, run_ranks: RunRanks, progress: Progress) -> None:
        self.poisoned = False
        """Set once a run has raised. TE then leaves classes patched, so the process must end."""
        self._run_ranks, self._progress = run_ranks, progress
        self._last_eager: EagerRuns = {}
        # Before 2.7, a collection during capture could free an old graph and break the new one.
        gc.disable()

    def check(
        self, workload: Workload, case: Case, source: GraphSource, launch: Launch | None = None
    ) -> CaseResult:
        started = time.perf_counter()
        settings = case.settings()
        settings["dtype"] = settings["dtype"] and workload.engine.dtype_name(case)
        result = CaseResult(case_id(case), "pass", settings=settings, ranks=workload.ranks(case))
        trial: Trial
        if isinstance(workload, Loop):
            trial = LoopTrial(
                workload, case, source, self._run_ranks, self._progress, self._last_eager
            )
        else:
            assert isinstance(workload, Program)
            assert launch is not None
            trial = ProgramTrial(workload, case, source, launch, self._progress)
        try:
            emulated = workload.engine.device.type == "cpu"
            if reason := conflict(case) or (emulated and why_gpu(case)):
                raise Unsupported(reason)
            result = trial.judge(result)
        except Unsupported as lack:
            self.poisoned |= isinstance(lack, UnsupportedMidway)
            result = replace(result, status="skipped", reason=str(lack))
        except Raised as raised:
            self.poisoned = True
            result = _after(raised, replace(result, ranks=max(result.ranks, raised.ranks)), case)
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            self.poisoned = True
            result = failed(
                result, Failure("usage", text=no_space(launch.logs if launch else None))
            )
        if isinstance(workload, Program):
            result = _redacted(workload.with_files(result))
        self.poisoned |= trial.poisoned
        seconds = round(time.perf_counter() - started, 3)
        return replace(result, seconds=seconds, capability=workload.engine.capability())


def _redacted(result: CaseResult) -> CaseResult:
    """Hide the secrets that only this worker has been told of. The id stays as it was planned."""
    return replace(redacted(result), case=result.case)


def _after(raised: Raised, result: CaseResult, case: Case) -> CaseResult:
    """A graph.py is not at fault for missing what another file of its own package adds."""
    source = case.graph_source
    if case.uses_graph_source and (file := file_needed(source, Path(), raised.failure.text)):
        reason = (
            f"the graph.py of {source} needs its own {file}, which did not run "
            f"({raised.failure.text}). Install that TE, and run on a GPU"
        )
        return replace(result, status="skipped", reason=reason)
    return failed(replace(result, traceback=raised.trace), raised.failure)
