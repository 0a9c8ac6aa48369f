"""Choosing the rank on which a failure begins, and describing its origin."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...core.failure import Mistake
from ...core.limits import MAX_LISTED_MODULES
from ...core.origin import ModuleRow, ModuleState, Origin, SourceLine
from ...record.probes.events import ProbeEvent, Trace
from .evidence import Examiner
from .finding import Finding

_COMPILED = "The probes do not look inside compiled code, since that would change its kernels."


class RankLogs(NamedTuple):
    """One rank's two logs, and what the comparison of the runs has found on that rank."""

    eager: Trace
    graphed: Trace
    wrong_gradients: Collection[str]
    right_checksums: Collection[int]
    """The checksums that the wrong tensors have in the eager run."""


class Located(NamedTuple):
    """An origin, with the common mistake that its evidence proves, if any."""

    origin: Origin
    mistake: Mistake | None
    subject: str
    line: SourceLine | None
    """The line that makes the mistake."""


def locate(ranks: Sequence[RankLogs], step: int, suspect: int) -> Located | None:
    """Return where the runs first differ in this step. Of equal ranks, `suspect` is chosen."""
    examiners = [Examiner(logs.eager, logs.graphed, logs.wrong_gradients) for logs in ranks]
    findings = {
        rank: finding
        for rank, (examiner, logs) in enumerate(zip(examiners, ranks, strict=True))
        if (finding := examiner.first_finding(step, logs.right_checksums))
    }
    if not findings:
        return None

    def lateness(rank: int) -> tuple[object, ...]:
        event = ranks[rank].eager.events[findings[rank].index]
        is_late = event.phase != "forward"
        return (
            findings[rank].is_received,
            event.step,
            is_late,
            event.call,
            is_late and rank != suspect,
        )

    rank = min(findings, key=lateness)
    finding, others = findings.pop(rank), findings.items()
    origin = replace(
        _origin(examiners[rank], finding, ranks[rank].eager, step),
        rank=rank,
        receivers=tuple(n for n, other in others if other.is_received and not finding.is_received),
        also_on=tuple(n for n, other in others if other.is_received == finding.is_received),
    )
    line = next(iter(finding.site or origin.lines), None)
    return Located(origin, finding.mistake, finding.subject, line)


def _origin(examiner: Examiner, finding: Finding, trace: Trace, step: int) -> Origin:
    events, event = trace.events, trace.events[finding.index]
    exits = [
        index
        for index, own in enumerate(events)
        if (own.kind, own.phase, own.module, own.step)
        == ("exit", "forward", event.module, event.step)
    ]
    call, site = event.call, finding.site if finding.mistake == "frozen branch" else ()
    site = site or event.site
    deeper = [replace(line, caption="the mistake, in the library") for line in finding.site[1:]]
    if event.kind == "gradient":  # It belongs to the pass of the module's latest node.
        passes = (
            e for e in reversed(events[: finding.index]) if e.module == event.module and e.call
        )
        latest = next(passes, event)
        call, site = latest.call if event.outputs else 0, latest.site
    earlier = [index for index in exits if index < finding.index]
    is_right = all(i in examiner.pairing.of_eager and not examiner.is_different(i) for i in earlier)
    places = {line.place for line in site}
    has_operation = event.kind not in ("exit", "gradient") and finding.mistake != "missing update"
    return Origin(
        phase=event.phase,
        module=event.module,
        module_class=trace.classes.get(event.module, ""),
        call=call,
        calls=len(exits),
        is_forward_right=event.phase == "backward" and bool(earlier) and is_right,
        operation=event.name if has_operation else "",
        lines=(*site, *(line for line in (*deeper, *finding.lines) if line.place not in places)),
        evidence=(*finding.evidence, *([_COMPILED] if event.kind == "compiled" else [])),
        modules=_module_rows(examiner, trace, event, step),
    )


def _module_rows(
    examiner: Examiner, trace: Trace, origin: ProbeEvent, step: int
) -> tuple[ModuleRow, ...]:
    """Return the modules in the order of their first calls, each with the state of both passes."""
    step = origin.step if origin.module else step
    states: dict[str, dict[bool, ModuleState]] = {}
    for index, event in enumerate(trace.events):
        if event.step != step or not event.module:
            continue
        own = states.setdefault(event.module, {})
        is_forward = event.phase == "forward"
        if is_forward and event.kind != "exit":
            continue
        if examiner.is_different(index):
            own[is_forward] = "affected"
        elif index in examiner.pairing.of_eager:
            own.setdefault(is_forward, "equal")
    names = list(states)
    first = 0
    if origin.module in states:
        states[origin.module][origin.phase == "forward"] = "origin"
        first = max(0, names.index(origin.module) - MAX_LISTED_MODULES // 2)
    return tuple(
        ModuleRow(
            name, trace.classes.get(name, ""), states[name].get(True), states[name].get(False)
        )
        for name in names[first : first + MAX_LISTED_MODULES]
    )
