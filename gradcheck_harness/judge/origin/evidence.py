"""Explaining the first pair of events whose outputs differ."""

from collections.abc import Collection

from ...core.wording import counted, some_of
from ...record.probes.events import AUTOCAST, FP8, MODE, ProbeEvent, Trace
from . import inputs
from .finding import Finding, changed, form_of, sentence, subject_of
from .pairing import Pairing, input_pairs, output_pairs, unequal
from .unwritten import harmless_differences
from .writers import last_writer

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_MOST_SENTENCES = 2


class Examiner:
    """Finds one rank's first difference, and gathers the evidence on it."""

    def __init__(self, eager: Trace, graphed: Trace, wrong_gradients: Collection[str]) -> None:
        self.pairing = Pairing(eager, graphed)
        self._classes, self._captures = eager.classes, graphed.captures
        self._harmless = harmless_differences(self.pairing)
        self._wrong_gradients = wrong_gradients

    def first_finding(self, step: int, right_checksums: Collection[int]) -> Finding | None:
        """Return the first difference from this step on.

        `right_checksums` are those that the wrong tensors should have. If all pairs are equal, they
        lead to an operation that the graphed run lacks.
        """
        pairing = self.pairing
        due = [index for index, event in enumerate(pairing.eager) if event.step >= step]
        if (index := next(filter(self.is_different, due), None)) is not None:
            return self._completed(self._examine(index))
        for index in due:
            event = pairing.eager[index]
            is_lacking = event.kind == "operation" and index not in pairing.of_eager
            if is_lacking and any(own.checksum in right_checksums for own in event.outputs):
                return self._completed(inputs.lacking_operation(pairing, index))
        for index in reversed(due):
            event = pairing.eager[index]
            is_last = event.kind == "gradient" and event.step == step and event.outputs
            if is_last and (name := self._parameter_of(event)) in self._wrong_gradients:
                text = f"The gradient of {name} is still right after its last accumulation."
                return Finding(index, [text, "Something changes it afterwards, such as a hook."])
        return None

    def is_different(self, index: int) -> bool:
        """Return whether an eager event shows a difference that can harm the training."""
        pairing = self.pairing
        ours, theirs = pairing.eager[index], pairing.counterpart(index)
        if ours.kind == "gradient":  # Runs may add up a gradient in different parts, and agree.
            is_wrong = self._parameter_of(ours) in self._wrong_gradients
            return is_wrong and (theirs is None or pairing.differs(index))
        if theirs is None or not pairing.differs(index):
            return False
        if ours.is_on_host:  # Outside a graph, such a draw is often only a data loader's seed.
            return bool(theirs.graph)
        return index not in self._harmless

    def _parameter_of(self, event: ProbeEvent) -> str:
        is_whole_model = self._classes.get(event.module) == event.module
        is_bare = is_whole_model and event.name in self._wrong_gradients
        return event.name if is_bare else f"{event.module}.{event.name}"

    def _examine(self, index: int) -> Finding:
        pairing = self.pairing
        ours, theirs = pairing.eager[index], pairing.counterpart(index)
        if ours.kind == "gradient":
            return self._wrong_gradient(index)
        assert theirs is not None
        if theirs.is_on_other_stream:
            text = (
                f"{subject_of(ours)} ran on another stream than the capture's, so the graph lacks "
                "it"
            )
            return Finding(index, [sentence(text)], mistake="other stream")
        if ours.is_on_host:
            text = (
                f"{subject_of(ours)} draws on the host, so every replay uses the number that it "
                "drew at capture"
            )
            return Finding(index, [sentence(text)], mistake="host draw")
        for operand, other in input_pairs(ours, theirs):
            if unequal(operand, other):
                return inputs.wrong_input(pairing, index, operand, other, self._examine)
        if ours.kind == "operation" and changed(ours.settings, theirs.settings):
            return inputs.other_numbers(index, ours, theirs)
        found = inputs.surplus_operation(pairing, index) if ours.kind in ("exit", "node") else None
        return found or Finding(index, [sentence(_same_inputs(ours, theirs))])

    def _wrong_gradient(self, index: int) -> Finding:
        pairing, ours = self.pairing, self.pairing.eager[index]
        name = self._parameter_of(ours)
        eagerly, with_graphs = (
            sum(
                (e.kind, e.name, e.module, e.step) == (ours.kind, ours.name, ours.module, ours.step)
                for e in events
            )
            for events in (pairing.eager, pairing.graphed_work())
        )
        if eagerly == with_graphs:
            text = f"{name} has a wrong gradient after this backward pass"
        else:
            text = (
                f"{name} gets a gradient {_times(eagerly)} in this step without graphs, and "
                f"{_times(with_graphs)} with them"
            )
        finding = Finding(index, [sentence(text)])
        if graph := self._overwriting_graph(index):
            finding.mistake, finding.subject = "overwritten gradient", name
            finding.site = self._captures[graph]
        own = [e for e in pairing.graphed if e.module == ours.module and e.kind != "replay"]
        graphs = [event.graph for event in own if event.graph]
        if graphs and not any(event.phase == "backward" for event in own):
            finding.evidence.append(
                f"A graph holds the forward pass of {ours.module}, and no backward pass goes "
                "through it."
            )
            finding.mistake, finding.site = "no gradient", self._captures[graphs[0]]
        return finding

    def _overwriting_graph(self, index: int) -> int:
        """Return the graph that assigns a gradient to which the eager run adds, or 0."""
        pairing, adds = self.pairing, []
        if not (theirs := pairing.counterpart(index)):
            return 0
        for events, position in (pairing.eager, index), (pairing.graphed, pairing.of_eager[index]):
            writers = (last_writer(events, position, own) for own in events[position].outputs)
            adds += [events[writer].name == "add_" for writer in writers if writer is not None]
        return theirs.graph if adds == [True, False] else 0

    def _completed(self, finding: Finding) -> Finding:
        """Add what the enclosing calls and the other replays show."""
        ours = self.pairing.eager[finding.index]
        self._compare_calls(
            finding, finding.index if ours.forward_event is None else ours.forward_event
        )
        self._find_second_forward(finding)
        self._find_second_unscaling(finding)
        return finding

    def _compare_calls(self, finding: Finding, index: int) -> None:
        """Describe the innermost enclosing call that is made in another way with graphs."""
        calls = (i for i in self.pairing.enclosing_calls(index) if i in self.pairing.of_eager)
        for depth, position in enumerate(calls):
            ours, theirs = (
                self.pairing.eager[position],
                self.pairing.graphed[self.pairing.of_eager[position]],
            )
            if depth:  # Only the innermost call shows the modes in which the code really ran.
                ours = ours._replace(
                    settings=tuple(s for s in ours.settings if s[0] not in (MODE, FP8, AUTOCAST))
                )
            is_origin = ours.module == self.pairing.eager[finding.index].module
            if not (
                texts := _call_differences(ours, theirs, "the module" if is_origin else ours.module)
            ):
                continue
            finding.evidence += [text for text in texts if text not in finding.evidence]
            settings = changed(ours.settings, theirs.settings)
            if finding.mistake == "frozen branch" and len(ours.inputs) != len(theirs.inputs):
                finding.mistake = None  # The arguments differ, and the code only follows them.
            if theirs.graph and MODE in settings:
                finding.mistake, finding.subject = "frozen mode", ours.module
                finding.site = self._captures[theirs.graph]
            elif theirs.graph and settings.get(AUTOCAST, ("",))[0] == "off":
                finding.mistake = "captured without autocast"
                finding.site = self._captures[theirs.graph]
            return

    def _find_second_forward(self, finding: Finding) -> None:
        """Note if a backward graph runs after its forward graph has been replayed once more."""
        pairing = self.pairing
        start, end = pairing.eager[finding.index].forward_event, pairing.of_eager.get(finding.index)
        if start is None or end is None or not pairing.graphed[end].graph:
            return
        paired = (pairing.of_eager[i] for i in range(start, finding.index) if i in pairing.of_eager)
        forward = pairing.graphed[position := next(paired, end)]
        for event in pairing.graphed[position:end]:
            if (
                event.kind == "replay"
                and event.graph == forward.graph != pairing.graphed[end].graph
            ):
                finding.evidence = [
                    "The activations that this backward pass needs have been overwritten."
                ]
                finding.mistake, finding.site, finding.lines = "second forward", event.site, []
                return

    def _find_second_unscaling(self, finding: Finding) -> None:
        """Note if a graph unscales the gradients, and `GradScaler.step` then does so again."""
        pairing, ours = self.pairing, self.pairing.eager[finding.index]
        eagerly, with_graphs = (
            [event for event in events if event.name == _UNSCALE]
            for events in (pairing.eager, pairing.graphed)
        )
        captured = [event for event in with_graphs if event.graph]
        if ours.phase in ("update", "") and captured and len(with_graphs) > len(eagerly):
            finding.mistake, finding.site = "captured unscale", captured[0].site


def _times(count: int) -> str:
    return {0: "never", 1: "once", 2: "twice"}.get(count, f"{count} times")


def _same_inputs(ours: ProbeEvent, theirs: ProbeEvent) -> str:
    """Describe an event that gets equal tensors in both runs, and still gives others."""
    start = f"{subject_of(ours)} gets equal tensors in both runs"
    for operand, other in output_pairs(ours, theirs):
        if other is None:
            counts = f"{len(theirs.outputs)} of its {counted(len(ours.outputs), 'gradient')}"
            return f"{start}, but with graphs it computes only {counts}"
        if form_of(operand) != form_of(other):
            return (
                f"{start}, but returns {form_of(other)} with graphs and {form_of(operand)} without"
            )
    if ours.is_random:
        return f"{start}, but it draws random numbers, and gets others with graphs"
    for operand, other in input_pairs(ours, theirs):
        if ours.kind == "operation" and operand.strides != other.strides:
            return (
                f"{start}, but their strides differ: {list(other.strides)} with graphs, and "
                f"{list(operand.strides)} without"
            )
    if ours.kind == "node":
        return (
            f"{subject_of(ours)} gets an equal gradient in both runs, but computes other "
            "gradients from it with graphs"
        )
    return f"{start}, but returns other values with graphs"


def _call_differences(ours: ProbeEvent, theirs: ProbeEvent, module: str) -> list[str]:
    """Return the ways, other than in the values of tensors, in which two calls of a module differ.

    Python numbers are mentioned only if nothing else differs, since many differ without harm.
    """
    settings, texts = changed(ours.settings, theirs.settings), []
    if MODE in settings:
        graphed, eager = settings.pop(MODE)
        texts.append(f"{module} is in {graphed} mode with graphs, and in {eager} mode without")
    for name in (name for name in (FP8, AUTOCAST) if name in settings):
        graphed, eager = settings.pop(name)
        texts.append(f"In {module}, {name} is {graphed} with graphs, and {eager} without")
    our_labels, their_labels = ([own.label for own in event.inputs] for event in (ours, theirs))
    if absent := [f"`{label}`" for label in our_labels if label not in their_labels]:
        texts.append(f"With graphs, {module} is not given {some_of(absent)}")
    if added := [f"`{label}`" for label in their_labels if label not in our_labels]:
        texts.append(f"Only with graphs is {module} given {some_of(added)}")
    texts += [
        f"the argument `{own.label}` of {module} {inputs.both_forms(own, other)}"
        for own, other in input_pairs(ours, theirs)
        if form_of(own) != form_of(other)
    ]
    numbers = settings | changed(ours.variables, theirs.variables)
    texts = texts or [
        f"In {module}, `{name}` is {graphed} with graphs, and {eager} without"
        for name, (graphed, eager) in numbers.items()
    ]
    return list(map(sentence, texts[:_MOST_SENTENCES]))
