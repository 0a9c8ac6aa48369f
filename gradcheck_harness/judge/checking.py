"""Checking one case in a worker, so that it has a result however its runs end."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.case import Case
from ..core.errors import DISK_FULL, Unsupported, UnsupportedMidway, no_space
from ..core.failure import Unusable
from ..core.ids import case_id
from ..core.results import CaseResult
from ..core.workload import failed, workload_of
from ..devices.machine import settings_as_run
from ..record.exceptions import Raised
from .settings import judge_with_settings
from .trainer import Assignment, Trainer
from .trial import Trial


def check(trainer: Trainer[Any], case: Case, assignment: Assignment) -> tuple[CaseResult, bool]:
    """Return the case's result, and whether this process is now unfit for another case.

    A process is unfit once a run has raised, because TE then leaves its classes patched.
    """
    started, device = time.perf_counter(), trainer.engine.device.type
    result = CaseResult(case_id(case), "pass", settings=settings_as_run(case, device))
    trainer.begin(case, assignment)
    method = workload_of(case).reference(case)
    trial = Trial(trainer, case, result, method)
    try:
        if reason := case.why_refused() or (device == "cpu" and case.why_gpu()):
            raise Unsupported(reason)
        result, poisoned = judge_with_settings(trial, trainer, case, result, method), False
    except Unsupported as lack:
        result = replace(result, status="skipped", reason=str(lack))
        poisoned = isinstance(lack, UnsupportedMidway)
    except Raised as raised:
        with_trace = replace(result, ranks=raised.ranks, traceback=raised.trace)
        result, poisoned = failed(with_trace, raised.failure), True
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        logs = Path(assignment.launch.logs) if assignment.launch.logs else None
        result, poisoned = failed(result, Unusable(message=no_space(logs))), True
    result = replace(
        trainer.finish(result),
        seconds=round(time.perf_counter() - started, 3),
        reference_digest=trial.reference_digest,
        capability=trainer.engine.capability(),
    )
    return result, poisoned or trial.poisoned
