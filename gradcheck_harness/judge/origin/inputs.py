"""Explaining an input that differs: a frozen number, or a tensor and whatever wrote it."""

from collections.abc import Callable
from itertools import pairwise

from ...core.wording import some_of
from ...record.probes.events import Operand, ProbeEvent
from .finding import Finding, changed, form_of, input_name, located, sentence, subject_of
from .pairing import Pairing, output_pairs, unequal
from .writers import is_collective, last_writer, views_of, writers, written_part

_MOST_VARIABLES = 2


def other_numbers(index: int, ours: ProbeEvent, theirs: ProbeEvent) -> Finding:
    """Return the finding for an operation that is given different Python numbers."""
    graphed, eager = next(iter(changed(ours.settings, theirs.settings).values()))
    variables = list(changed(ours.variables, theirs.variables).items())[:_MOST_VARIABLES]
    was = (
        "was {} at capture, and is now {}" if theirs.graph else "is {} with graphs, and {} without"
    )
    given = (
        (
            f"In the graph, {subject_of(ours)} is given {graphed}, the value at capture. Without "
            f"graphs it is given {eager}."
        )
        if theirs.graph
        else sentence(f"{subject_of(ours)} is given {graphed} with graphs, and {eager} without")
    )
    shown = [
        f"`{name}` {was.format(*pair)}." for name, pair in variables if pair != (graphed, eager)
    ]
    names = " and ".join(f"`{name}`" for name, _ in variables)
    finding = Finding(index, [given, *shown], subject=names or "that number")
    finding.mistake = "frozen number" if theirs.graph else None
    if ours.site != theirs.site:
        finding.quote(theirs.site, "with graphs")
    return finding


def both_forms(ours: Operand, theirs: Operand) -> str:
    """Return the end of a sentence on a tensor that has another type or shape with graphs."""
    return f"is {form_of(theirs)} with graphs, and {form_of(ours)} without"


def lacking_operation(pairing: Pairing, index: int) -> Finding:
    """Return the finding for an eager operation that the graphed run lacks.

    It is placed at the first of the lacking operations that lead to this one.
    """
    eager = pairing.eager
    while (earlier := _lacking_writer(pairing, index)) is not None:
        index = earlier
    event = eager[index]
    neighbours = [
        next((own for i in span if (own := pairing.counterpart(i))), None)
        for span in (range(index, -1, -1), range(index, len(eager)))
    ]
    replays = [own.replay if own else 0 for own in neighbours]
    is_captured_update = any(own.graph and own.phase == "update" for own in pairing.graphed)
    if (
        event.phase == "update"
        and is_captured_update
        and (names := _not_updated(pairing, event.step))
    ):
        text = f"The graph lacks the update of {some_of(names)}, which the eager run makes."
        return Finding(index, [text], mistake="missing update")
    if replays[0] and replays[0] == replays[1]:
        text = f"The graph lacks {subject_of(event)}, which the eager run executes here."
        return Finding(index, [text], mistake="frozen branch")
    return Finding(index, [f"Only the eager run executes {subject_of(event)} here."])


def _not_updated(pairing: Pairing, step: int) -> list[str]:
    """Return the parameters that only the eager run writes to in a step."""
    eager, graphed = (
        {
            own.name: None
            for event in events
            if event.step == step and event.kind == "operation"
            for own in event.outputs
            if own.name
        }
        for events in (pairing.eager, pairing.graphed)
    )
    return [name for name in eager if name not in graphed]


def _lacking_writer(pairing: Pairing, index: int) -> int | None:
    """Return the latest lacking operation of the same step that wrote an input of an event."""
    eager, event = pairing.eager, pairing.eager[index]
    found = (last_writer(eager, index, operand) for operand in event.inputs)
    return max(
        (
            writer
            for writer in found
            if writer is not None and writer not in pairing.of_eager
            if (eager[writer].kind, eager[writer].step, eager[writer].phase)
            == ("operation", event.step, event.phase)
        ),
        default=None,
    )


def wrong_input(
    pairing: Pairing, index: int, ours: Operand, theirs: Operand, examine: Callable[[int], Finding]
) -> Finding:
    """Explain an input that differs. `examine` explains an earlier pair that differs too."""
    eager, graphed, reader = pairing.eager, pairing.graphed, pairing.of_eager[index]
    name, our_writer = input_name(eager[index], ours), last_writer(eager, index, ours)
    # A writer that is paired with an event after the reader has no true counterpart.
    twin = pairing.of_eager.get(-1 if our_writer is None else our_writer)
    twin = twin if twin is not None and twin < reader else None
    if our_writer is not None and twin is not None and pairing.differs(our_writer):
        return examine(our_writer)
    if frozen := _frozen_index(pairing, (index, ours), (reader, theirs)):
        return frozen
    if ours.dtype != theirs.dtype or ours.shape != theirs.shape:
        return Finding(index, [sentence(f"{name} {both_forms(ours, theirs)}")])
    their_writers = list(writers(graphed, *(source := _before_copies(pairing, reader, theirs))))
    theirs, latest = source[1], next(iter(their_writers), None)
    finding = Finding(index, [sentence(f"{name} already differs")])
    if latest is not None and is_collective(graphed[latest]):
        finding.evidence.append(f"It came from another rank, through {located(graphed[latest])}.")
        finding.is_received = True
        return finding
    if _was_overwritten(pairing, finding, twin, ours, theirs, their_writers):
        return finding
    if our_writer is not None and twin is None and eager[our_writer].kind == "operation":
        return lacking_operation(pairing, our_writer)
    if our_writer is not None and twin is None and _is_never_called(pairing, eager[our_writer]):
        return Finding(our_writer, ["Only the eager run calls this module."])
    if our_writer is not None and twin is not None and twin == latest:
        return _changed_unseen(pairing, finding, our_writer, ours, theirs)
    if latest is not None and _is_surplus(graphed, latest, pairing.of_graphed, index):
        return _added_operation(finding, graphed[latest], graphed[reader])
    if our_writer is not None and twin is not None:
        return _other_tensor(pairing, finding, our_writer, ours)
    if latest is not None and graphed[latest].graph and not graphed[reader].graph and not ours.name:
        writer = located(graphed[latest])
        finding.evidence.append(
            f"It is an output of a graph, which {writer} overwrites at each replay."
        )
        finding.quote(graphed[latest].site, "overwritten here")
        finding.mistake = "overwritten output"
        return finding
    finding.evidence.append("No probed operation has written it in this step or the one before.")
    finding.is_received = True
    return finding


def _is_never_called(pairing: Pairing, event: ProbeEvent) -> bool:
    """Return whether an eager event is the call of a module that the graphed run never enters."""
    return event.kind == "exit" and all(own.module != event.module for own in pairing.graphed)


def surplus_operation(pairing: Pairing, index: int) -> Finding | None:
    """Explain a module's or a node's wrong output by an operation that only one run executes."""
    eager, graphed, position = pairing.eager, pairing.graphed, pairing.of_eager[index]
    for ours, theirs in output_pairs(eager[index], graphed[position]):
        if theirs is None or not unequal(ours, theirs):
            continue
        writer = last_writer(eager, index, ours)
        if writer is not None and _is_surplus(eager, writer, pairing.of_eager, position):
            return lacking_operation(pairing, writer)
        writer = last_writer(graphed, position, theirs)
        if writer is not None and _is_surplus(graphed, writer, pairing.of_graphed, index):
            finding = Finding(index, ["Its inputs are equal, and its output is not."])
            return _added_operation(finding, graphed[writer], graphed[position])
    return None


def _is_surplus(events: list[ProbeEvent], index: int, pairs: dict[int, int], reader: int) -> bool:
    """Return whether the other run lacks an operation, at least before its event `reader`."""
    return events[index].kind == "operation" and pairs.get(index, reader) >= reader


def _added_operation(finding: Finding, added: ProbeEvent, reader: ProbeEvent) -> Finding:
    """Describe an input that was written by an operation which the eager run does not execute."""
    is_frozen = bool(added.graph) and added.replay == reader.replay
    who = "the graph" if is_frozen else "the graphed run"
    finding.evidence.append(
        f"That was written by {located(added)}, which only {who} executes here."
    )
    finding.quote(added.site, "written here")
    if is_frozen:
        finding.mistake, finding.site = "frozen branch", added.site
    return finding


def _other_tensor(pairing: Pairing, finding: Finding, writer: int, ours: Operand) -> Finding:
    """Describe an input whose right values the graphed run has written to other memory."""
    twin = pairing.graphed[position := pairing.of_eager[writer]]
    written = writer, written_part(pairing.eager[writer], ours)
    if twin.outputs and (frozen := _frozen_index(pairing, written, (position, twin.outputs[0]))):
        return frozen
    finding.evidence.append(
        f"The right values come from {located(twin)}, but the graphed run reads another tensor."
    )
    finding.quote(twin.site, "the right values")
    return finding


def _before_copies(pairing: Pairing, reader: int, tensor: Operand) -> tuple[int, Operand]:
    """Follow a tensor back through the copies that only the graphed run makes, as into an input."""
    while (writer := last_writer(pairing.graphed, reader, tensor)) is not None:
        event = pairing.graphed[writer]
        is_copy = event.name == "copy_" and writer not in pairing.of_graphed
        sources = [own for own in event.inputs if is_copy and own.value == tensor.value]
        if not sources or event.step != pairing.graphed[reader].step:
            break
        reader, tensor = writer, sources[0]
    return reader, tensor


def _frozen_index(
    pairing: Pairing, ours: tuple[int, Operand], theirs: tuple[int, Operand]
) -> Finding | None:
    """Return the finding if the two tensors were selected with different Python indices."""
    eager, graphed = pairing.eager, pairing.graphed
    for index, other in zip(views_of(eager, *ours), views_of(graphed, *theirs), strict=False):
        view, twin = eager[index], graphed[other]
        if (view.name, view.site) == (twin.name, twin.site) and changed(
            view.settings, twin.settings
        ):
            return other_numbers(index, view, twin)
    return None


def _was_overwritten(
    pairing: Pairing,
    finding: Finding,
    twin: int | None,
    ours: Operand,
    theirs: Operand,
    their_writers: list[int],
) -> bool:
    """Add the evidence, and return True, if the graphed tensor once held the right values.

    `twin` is the graphed event that computed those values, if that is known.
    """
    graphed = pairing.graphed
    for later, earlier in pairwise(their_writers):
        first, second = graphed[earlier], graphed[later]
        if earlier != twin and written_part(first, theirs).value != ours.value:
            continue
        is_replayed = bool(first.graph and second.graph and first.replay != second.replay)
        if is_replayed:
            replay = next(e for e in graphed if e.kind == "replay" and e.replay == second.replay)
            culprit, site = f"a later {located(replay).replace('`', '')}", replay.site
        else:
            only = "" if later in pairing.of_graphed else ", which only the graphed run executes,"
            culprit, site = located(second) + only, second.site
        finding.evidence = [
            sentence(
                f"{input_name(pairing.eager[finding.index], ours)} was right when "
                f"{located(first)} wrote it, but {culprit} has overwritten it"
            )
        ]
        finding.quote(site, "overwritten here")
        if is_replayed and first.phase != "backward" and first.graph == second.graph:
            finding.mistake = "overwritten output"
            # A copy of the output would not help if a backward graph needs the same replay.
            own = (e for e in graphed if e.graph not in (0, first.graph) and e.phase == "backward")
            if first.module and any(event.module == first.module for event in own):
                finding.mistake, finding.site = "second forward", site
        return True
    return False


def _changed_unseen(
    pairing: Pairing, finding: Finding, writer: int, ours: Operand, theirs: Operand
) -> Finding:
    """Describe a tensor that was equal in both runs when it was last seen to be written."""
    event = pairing.eager[writer]
    written = written_part(event, ours)
    start = f"It was still equal after {located(event)}."
    if written.value == theirs.value and pairing.graphed[pairing.of_eager[writer]].graph:
        finding.evidence.append(
            f"{start} Without graphs, a kernel from outside torch then writes it. The graph "
            "lacks that kernel."
        )
        finding.mistake, finding.site = "other stream", event.site
    else:
        finding.evidence.append(
            f"{start} Something that the probes cannot see has written it since, such as a kernel "
            "from outside torch, or a graph that uses freed memory."
        )
    finding.quote(event.site, "still equal here")
    return finding
