"""Telling the graphs' fault from that of a setting, when the reference has neither.

Settings such as recomputation promise not to change the numbers. A reference without them also
catches what the case gets wrong without graphs. It takes further runs only if the case fails. If
the reference has to keep the settings, they get a comparison of their own once the graphs pass.
"""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..core.case import Case
from ..core.failure import OtherSteps, OtherTraining, Unstable, WrongNumbers
from ..core.reference import Reference
from ..core.results import CaseResult
from ..core.workload import failed
from ..record.exceptions import Raised
from .trainer import Trainer
from .trial import Trial

_WORDS_FOR_RUNS = {
    "with graphs": "in this job",
    "With graphs": "In this job",
    "without graphs": "in the plain job",
    "Without graphs": "In the plain job",
    "with them": "in this job",
    "the graphed run": "this job",
    "the eager run": "the plain job",
    "without": "in the plain job",
}
"""The evidence speaks of graphs. These words replace that where neither run has any."""


def judge_with_settings(
    trial: Trial, trainer: Trainer[Any], case: Case, passed: CaseResult, reference: Reference
) -> CaseResult:
    """Return the trial's result, or that of the settings alone if the failure needs no graph."""
    if (alone := reference.of_settings or reference.of_kept_settings) is None:
        return trial.judge()
    if isinstance(result := _outcome(trial), Raised):
        has_settings = result.failure.run not in (None, alone.name)
        is_due = has_settings and not trainer.is_brief()
        if is_due and (found := _of_settings(trainer, case, passed, alone)):
            return found
        raise result
    failure = result.failure
    if reference.of_kept_settings:
        return result if failure else _of_settings(trainer, case, passed, alone) or result
    if trainer.is_brief() and isinstance(failure, OtherTraining):
        # The runs differ before any capture. A search need not know which setting does that.
        kind, rank, tensor = failure.tensor_kind, failure.rank, failure.tensor
        wrong = WrongNumbers(tensor_kind=kind, symptom="wrong values", rank=rank, tensor=tensor)
        return failed(result, wrong)
    if isinstance(failure, OtherTraining | Unstable):
        return _of_settings(trainer, case, passed, alone) or result
    if isinstance(failure, WrongNumbers) and not trainer.is_brief():
        # The run that repeated the reference had the settings, and gave the reference's numbers.
        settings = reference.without_each_setting(case)
        return failed(result, replace(failure, cleared_settings=", ".join(settings)))
    return result


def _outcome(trial: Trial) -> CaseResult | Raised:
    """Return a trial's result or its error.

    A run that is forked inside an `except` block would take that error for the cause of its own.
    """
    try:
        return trial.judge()
    except Raised as raised:
        return raised


def _of_settings(
    trainer: Trainer[Any], case: Case, passed: CaseResult, method: Reference
) -> CaseResult | None:
    """Compare the case without graphs with the reference, and return None if they are equal."""
    if isinstance(result := _outcome(Trial(trainer, case, passed, method)), Raised):
        if result.failure.run == method.subject.name:
            result.failure = replace(result.failure, setting=_guilty(trainer, case, passed, method))
        raise result
    if isinstance(failure := result.failure, OtherSteps):
        settings = " or ".join(method.without_each_setting(case))
        return failed(result, replace(failure, setting=settings))
    if not isinstance(failure, WrongNumbers):
        return result if failure else None
    if failure.origin:
        evidence = tuple(map(_reworded, failure.origin.evidence))
        failure = replace(failure, origin=replace(failure.origin, evidence=evidence))
    rows = [row._replace(diagnosis=_reworded(row.diagnosis)) for row in result.differences]
    failure = replace(failure, setting=_guilty(trainer, case, passed, method))
    return failed(replace(result, differences=rows), failure)


def _guilty(trainer: Trainer[Any], case: Case, passed: CaseResult, method: Reference) -> str:
    """Return the first setting without which the case equals the reference, or else all of them."""
    variants = method.without_each_setting(case)
    for name, variant in variants.items() if len(variants) > 1 else ():
        with suppress(Raised):
            if Trial(trainer, variant, passed, method).agrees():
                return name
    return " or ".join(variants)


def _reworded(text: str) -> str:
    return re.sub("|".join(_WORDS_FOR_RUNS), lambda found: _WORDS_FOR_RUNS[found[0]], text)
