"""Choosing the named mistake that explains a script's wrong numbers."""

from dataclasses import replace

from ...core.failure import Mistake, WrongNumbers
from ...core.origin import SourceLine
from ...core.reference import GRAPHED
from ...core.results import CaseResult
from ...judge.compare import wrong_tensors
from ...judge.origin.locate import Located
from ...judge.trainer import Ask
from ...record.recording import Recording

_DECISIVE: tuple[Mistake, ...] = (
    "second forward",
    "captured unscale",
    "captured scheduler",
    "other stream",
    "host draw",
)
"""The probes' findings that outrank a watcher's suspicion, which may be of a later mistake."""
FROZEN_PYTHON: tuple[Mistake, ...] = (
    "frozen number",
    "frozen branch",
    "frozen mode",
    "captured scheduler",
    "missing update",
)
"""The probes' findings that two different commands can also produce."""


def with_proved_mistake(failure: WrongNumbers, found: Located) -> WrongNumbers:
    """Return the failure with the mistake that the probes' evidence shows, if it has no better."""
    # The order of the replays shows a second forward, whatever values the overwritten memory held.
    if failure.no_origin and found.mistake != "second forward":
        return failure
    is_outranked = failure.mistake and found.mistake not in _DECISIVE
    if is_outranked and not found.mistake:  # The suspicion says more than this evidence.
        lines = tuple(line for line in found.origin.lines if not line.caption)
        return replace(failure, origin=replace(found.origin, lines=lines, evidence=()))
    if not found.mistake or is_outranked or failure.is_origin_tolerated:
        return failure
    failure = replace(failure, mistake=found.mistake, subject=found.subject)
    if found.line:
        return replace(failure, place=found.line.place, source_line=found.line.text)
    return failure


def with_scheduler(found: Located, captured_step: SourceLine | None) -> Located:
    """Blame a scheduler that is stepped in a capture, if the frozen Python is its or its rate."""
    if not captured_step or found.mistake not in ("frozen number", "frozen branch"):
        return found
    is_on_its_line = found.line is not None and found.line.place == captured_step.place
    if is_on_its_line or found.origin.phase == "update":
        return found._replace(mistake="captured scheduler", line=captured_step)
    return found


def missing_wait(
    result: CaseResult, runs: tuple[Recording, Recording], ask: Ask
) -> WrongNumbers | None:
    """Return the failure as a missing wait, if waiting for the GPU around each replay cures it."""
    failure, (reference, graphed) = result.failure, runs
    if not isinstance(failure, WrongNumbers) or failure.mistake:
        return None
    remarks = graphed.remarks[failure.rank]
    # A failure that comes and goes by itself could pass this test by chance.
    may_be_race = failure.no_origin in ("changed", "vanished") and failure.symptom != "erratic"
    if not (line := remarks.replay_line) or not (may_be_race or remarks.replays_on_side_stream):
        return None
    waiting = ask(GRAPHED, question="waits", last_step=failure.step + 1)
    if not waiting or failure.step not in waiting.steps:
        return None
    if next(wrong_tensors(reference, waiting, result.settings["tolerance"]), None):
        return None
    return replace(
        failure,
        mistake="missing wait",
        place=line.place,
        source_line=line.text,
        origin=None,
        no_origin=None,
    )
