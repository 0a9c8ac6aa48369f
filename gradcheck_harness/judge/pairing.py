"""Which of a program's state and logged values can be compared, and the gaps that the rest leave.

A graphed script has tensors and lines that its eager form lacks, such as static buffers. So a
tensor of a paired role counts only where both runs have it, and use it alike.
"""

import math
from collections.abc import Collection, Iterator

from ..gaps import Gap, GapKind
from . import compare
from .recorder import PAIRED_ROLES, Key
from .recording import Recording
from .results import LOGGED
from .script_wording import some_of

_OUTSIDE_MODULES = ("copy", "loose")


def used_by_one_run(eager: Recording, graphed: Recording) -> set[str]:
    """Return the names of the tensors outside modules that only one run works with.

    One that the eager run never changes is a constant, or a graph's static buffer. A variable that
    only the eager run fills is the input that such a buffer stands in for.
    """
    names = set()
    for key in eager.spans():
        is_variable = key.role == "loose" and not {".", "["} & set(key.stem)
        if key.role in _OUTSIDE_MODULES and key.stem not in eager.changed:
            names.add(key.stem)
        if is_variable and key.stem not in graphed.changed:
            names.add(key.stem)
    return names


def unrepeatable(eager: Recording, again: Recording, tolerance: float) -> set[str]:
    """Return the names of the state and the logged values that differ between two eager runs."""
    steps = min(eager.steps, again.steps, key=len)
    return {
        key.stem
        for step in steps
        for key, row in compare.differences(eager, again, step, tolerance).items()
        if key.role in PAIRED_ROLES and key.role != "final" and row.status != "ok"
    }


def gaps(eager: Recording, graphed: Recording, unrepeated: Collection[str]) -> list[Gap]:
    """Return a gap for each reason why something that training produces was not compared."""
    reasons: dict[tuple[GapKind, str], dict[str, None]] = {}
    for name in sorted(unrepeated):
        reasons.setdefault(("unrepeatable values", "Two eager runs differ in these"), {})[name] = (
            None
        )
    for key, kind, reason in _left_out(eager, graphed):
        if key.stem not in unrepeated:
            reasons.setdefault((kind, reason), {})[key.stem] = None
    return [
        Gap(kind, f"{reason}, so they were not compared: {some_of(list(map(_in_words, names)))}.")
        for (kind, reason), names in reasons.items()
    ]


def _left_out(eager: Recording, graphed: Recording) -> Iterator[tuple[Key, GapKind, str]]:
    ours, theirs = ({(key.stem, key.rank) for key in run.spans()} for run in (eager, graphed))
    for name, run, of_other in ("eager", eager, theirs), ("graphed", graphed, ours):
        for key in run.spans():
            if key.role not in PAIRED_ROLES or key.role == "logged" or key.stem not in run.changed:
                continue
            if (key.stem, key.rank) not in of_other:
                if key.role != "loose":
                    yield key, "unpaired values", f"Only the {name} run has these"
            elif key.stem in eager.ignored and (key.role == "copy" or run is eager):
                yield key, "unpaired values", f"Only the {name} run changes these"
    for step in graphed.steps:
        expected = eager.digests(step)
        for key, actual in graphed.digests(step).items():
            if key.role not in PAIRED_ROLES or key.role == "loose" or key.stem in eager.ignored:
                continue
            if actual and compare.is_pair(key, expected.get(key), actual):
                if math.isnan(actual.peak):
                    yield key, "nan values", "These hold NaN in both runs"
            elif key.role == "logged" and _is_missed(key, step, graphed, key in expected):
                yield key, "unpaired values", "The eager run does not read these at the same steps"
            elif key.role != "logged" and key in expected:
                yield key, "unpaired values", "The runs keep these in different shapes or types"


def _is_missed(key: Key, step: int, graphed: Recording, eager_reads_it: bool) -> bool:
    """Return whether a value that was not compared may have come from a graph.

    In the step of the first capture, a warm-up runs the script's lines more often.
    """
    remarks = graphed.remarks[key.rank]
    is_warm_up = eager_reads_it and step == remarks.first_capture < len(graphed.steps)
    return step >= remarks.read_after_replay.get(key.name, math.inf) and not is_warm_up


def _in_words(name: str) -> str:
    return f"the values {name}" if name.startswith(LOGGED) else name
