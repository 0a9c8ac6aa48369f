"""The verdict on one case."""

import gc
import time
import traceback
from dataclasses import replace

from ..cases.case import Case
from ..cases.ids import case_id
from ..cases.rules import conflict
from ..engines.engine import Engine
from ..engines.sources import GraphSource
from ..errors import Unsupported
from ..explain.diagnosis import describe_instability, diagnose
from ..explain.evidence import EagerEvidence, overwritten_gradients
from ..results import FREED_MEMORY, CaseResult
from . import compare
from .exceptions import describe, why_unsupported
from .runs import run_eager, run_graphed
from .trace import Trace


class Checker:
    """Checks cases one after another in this process."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.poisoned = False
        """Set once a run has raised. TE then leaves classes patched, so the process must end."""
        self._last_eager: tuple[Case, Trace] | None = None
        self._phase = "eager"
        # Before 2.7, a collection during capture could free an old graph and break the new one.
        gc.disable()

    def check(self, case: Case, source: GraphSource) -> CaseResult:
        started = time.perf_counter()
        try:
            result = self._judge(case, source)
        except (Exception, SystemExit) as error:
            lack = why_unsupported(error, source)
            harmless = isinstance(error, Unsupported) or (lack and self._phase == "eager")
            self.poisoned = not harmless
            if lack:
                result = CaseResult("", "skipped", lack)
            else:
                reason, cause = describe(error, self._phase, source)
                result = CaseResult(
                    "", "error", reason, cause=cause, traceback=traceback.format_exc()
                )
        return replace(
            result,
            case=case_id(case),
            settings=case.settings() | {"dtype": self.engine.dtype_name(case)},
            seconds=round(time.perf_counter() - started, 3),
        )

    def tidy(self) -> None:
        gc.collect()
        self.engine.release_memory()

    def _judge(self, case: Case, source: GraphSource) -> CaseResult:
        if reason := conflict(case):
            raise Unsupported(reason)
        self._phase = "eager"
        self.engine.require(case)
        if self._last_eager is None or self._last_eager[0] != case.eager_twin():
            self._last_eager = None  # frees its memory before the next is made
            self._last_eager = case.eager_twin(), run_eager(case, self.engine)
        eager = self._last_eager[1]
        self._phase = "graphed"
        graphed = run_graphed(case, self.engine, source, eager)
        result = CaseResult("", "pass", tensors=compare.tensor_list(eager, graphed))
        if not compare.identical(eager, graphed):
            result = self._look_closer(
                case, source, compare.on_host(eager), compare.on_host(graphed), result
            )
        if result.status == "pass" and graphed.stray_write:
            traced = run_graphed(case, self.engine, source, eager, trace_frees=True)
            reason = (
                f"A graph writes to {FREED_MEMORY}: {traced.stray_write or graphed.stray_write}. "
                "The numbers agree here, but replay damages whatever gets that memory next."
            )
            return replace(result, status="error", reason=reason, cause=FREED_MEMORY)
        return result

    def _look_closer(
        self, case: Case, source: GraphSource, eager: Trace, graphed: Trace, passed: CaseResult
    ) -> CaseResult:
        rows = list(compare.differences(eager, graphed, case.tolerance))
        result = replace(passed, differences=rows)
        if worthless := compare.why_worthless(eager):
            reason = f"This case proves nothing: {worthless}."
            return replace(result, status="error", reason=reason, cause="no reference")
        if not result.wrong:
            note = f"Equal within the tolerance of {case.tolerance}, not exactly." if rows else ""
            return replace(result, reason=note)

        self._phase = "second eager"
        evidence = EagerEvidence(case)
        again = compare.on_host(run_eager(case, self.engine, evidence))
        drift = [r for r in compare.differences(eager, again, case.tolerance) if r.status != "ok"]
        if drift:
            reason = describe_instability(drift)
            return replace(result, status="unstable", reason=reason, cause="unstable")
        if eager.attention != graphed.attention and eager.attention and graphed.attention:
            raise Unsupported(
                f"TE chose {eager.attention} attention eagerly and {graphed.attention} during "
                "capture, which round differently; set --attention"
            )

        def watch_graphed(steps: int) -> set[tuple[int, str]]:
            try:
                return overwritten_gradients(replace(case, steps=steps), self.engine, source, eager)
            except Exception:  # the failure stands, with less to say about it
                self.poisoned = True
                return set()

        diagnosis = diagnose(rows, eager, graphed, evidence, self.engine.dtype(case), watch_graphed)
        return replace(
            result,
            status="fail",
            reason=diagnosis.sentence,
            cause=diagnosis.cause,
            differences=diagnosis.rows,
        )
