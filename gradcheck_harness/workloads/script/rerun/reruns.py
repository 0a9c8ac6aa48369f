"""Turning each graph that the script captures by hand into a stand-in that runs its Python."""

import gc
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from ....core.failure import Exceptional, Failure, RerunRaised
from ....core.gaps import Gap
from ....core.patches import patch
from ....record.exceptions import as_data, is_framework
from ....record.live.graphs import Capture, Graphs, Onlooker, Use
from ....record.live.link import Link
from ....record.live.places import Place, user_frames
from ....record.recorder import Role
from ....record.remarks import Suspicion
from ..recording.models import Models, own_tensors
from ..recording.repeatable import random_state_digest
from ..recording.slots import Slot
from ..recording.variables import address_of
from .blocks import Block, CannotRerun, Position, captured_block, positions, shared_frame
from .gradients import AssignedGradients
from .inputs import Inputs
from .registry import Registry
from .scope import HostGenerators, Modes
from .stand_in import StandIn, restoring
from .survey import Survey
from .untrained import Computations, Untrained
from .writes import writes_between

_OFFER = 'Give the same training without graphs as --eager "COMMAND".'
_SETTLE = "To settle this, give the training as you would write it without graphs as --eager."
_OVERWRITTEN_GRADIENTS = (
    "a replay overwrites `{}` before an update has used it. The script looks at that gradient in "
    "between, so the reference overwrote it too. If the gradients should add up, they are wrong."
)
_REPEATED_DRAWS = (
    "the random generator is in the same state at the replays of two steps, so both steps draw the "
    "same numbers. The reference did the same, which is wrong unless the script means to."
)
_NEVER_FILLED = (
    "each replay starts from the value that `{}` had before the capture, which never changes. The "
    "reference did the same. If each replay should continue from the last one, the graph is wrong."
)
_UNUSED_BATCH = (
    "the input `{0}` never changes after the capture, so both runs used the same data at every "
    "replay. `{1}` looks like data that is meant for that input. If it is, fill the captured "
    "tensor with `copy_` before each replay. If the input is meant to stay, the script is right."
)
_RECENT_SUSPICIONS = 16


@dataclass
class _Beginning:
    """What was noted as a capture began."""

    stack: list[Position]
    survey: Survey
    modes: Modes
    generators: HostGenerators
    accesses: Computations
    exception: BaseException | None
    """The exception that was being handled, if any."""


class Reruns(Onlooker):
    """Gives each capture a stand-in, and runs that stand-in in place of each replay."""

    def __init__(self, link: Link, graphs: Graphs, models: Models) -> None:
        self._link, self._graphs, self._models = link, graphs, models
        self._registry, self._gradients, self._untrained = (
            Registry(),
            AssignedGradients(),
            Untrained(),
        )
        self._beginning: _Beginning
        self._during_capture = ExitStack()
        self._updates = 0
        self._replay_lines: set[tuple[object, ...]] = set()
        """The call stacks that have replayed a graph since the last update."""
        self._open_doubts: dict[Use, tuple[Place, list[str]]] = {}
        """For each graph, what is unclear unless a later replay clears it up."""
        self._set_aside: set[object] = set()
        """The names of the slots that hold other values than the script's, during a run."""

    def capturing(self, capture: Capture) -> None:
        stack, self._link.is_capturing = positions(), True
        if gc.isenabled():  # A collection could free an old graph, which would break this capture.
            gc.disable()
            self._during_capture.callback(gc.enable)
        if any(o.latest.grad_fn for other in self._registry if other.runs for o in other.outputs):
            # The capture may go backward through an earlier run, which this block's run must too.
            self._during_capture.enter_context(patch("backward passes", _retaining))
        self._beginning = _Beginning(
            stack,
            Survey(self._roots(stack)),
            Modes(),
            HostGenerators(self._link.order.emulated),
            self._during_capture.enter_context(Computations(self._graphs)),
            sys.exc_info()[1],
        )

    def closing(self, capture: Capture) -> None:
        self._during_capture.close()

    def captured(self, capture: Capture) -> None:
        beginning = self._beginning
        del self._beginning
        self._link.is_capturing = sys.exc_info()[1] is not beginning.exception
        place = capture.place
        try:
            first, _ = shared_frame(beginning.stack, end := positions())
            place = Place(first.frame.f_code.co_filename, first.line)
            stand_in = self._stand_in(place, captured_block(beginning.stack, end), beginning)
        except CannotRerun as reason:  # It matters only if the script replays this graph.
            capture.stand_in = partial(self._refuse, place, str(reason))
        else:
            capture.stand_in = partial(self._replay, stand_in, capture.use)
        if any(earlier.runs for earlier in self._registry):
            gc.collect()  # A stand-in keeps its graph in a reference cycle, with all its memory.

    def _roots(self, stack: list[Position]) -> list[object]:
        files = ((position.frame, position.frame.f_code.co_filename) for position in stack)
        return [*(frame for frame, file in files if not is_framework(file)), *self._models.alive()]

    def _stand_in(self, place: Place, block: Block, beginning: _Beginning) -> StandIn:
        before, accesses = beginning.survey, beginning.accesses
        if iterator := before.advanced_iterator():
            raise CannotRerun(f"it uses up the iterator `{iterator}`")
        after = Survey([block.frame, *before.holders()])
        named, assigned = (
            [Slot.variable(block.frame, name) for name in sorted(names)]
            for names in (block.names, block.assigned)
        )
        writes = writes_between(before, after, assigned, self._registry.is_output)
        inputs = Inputs(
            place, self._updates, accesses.read, set(named), partial(self._doubt, place)
        )
        inputs.note_inputs(before)
        stand_in = StandIn(
            place, block, beginning.modes, beginning.generators, accesses, inputs, writes
        )
        stand_in.note_constants(before)
        for earlier in self._registry:  # This graph may take an earlier one's outputs as inputs.
            if earlier.runs and any(address_of(o.latest) in accesses.read for o in earlier.outputs):
                earlier.handles.search(Survey([block.frame], follows_globals=False))
        self._registry.add(stand_in, before)
        return stand_in

    def _replay(self, stand_in: StandIn, use: Use) -> None:
        """Run a stand-in, in order with the work on every stream, and report what goes wrong."""
        self._synchronize()
        self._look_for_batches(stand_in)
        try:
            self._run(stand_in)
        except CannotRerun as reason:
            self._refuse(stand_in.place, str(reason))
        except Exception as error:
            self._link.stop(_failure_of(error, stand_in.place, self._link), traceback.format_exc())
        self._synchronize()
        doubts = [_NEVER_FILLED.format(name) for name in stand_in.never_filled()]
        doubts += [_UNUSED_BATCH.format(*pair) for pair in stand_in.unfilled.found().items()]
        self._open_doubts[use] = stand_in.place, doubts

    def _look_for_batches(self, stand_in: StandIn) -> None:
        """Look for batches that the graph misses, at a line's first replay in a step."""
        lines = tuple(map(Place.of, user_frames()))
        if lines not in self._replay_lines and stand_in.unfilled.schedule.is_due():
            buffers = {id(t) for module in self._models.alive() for _, t in own_tensors(module)}
            inputs = {
                name: tensor
                for name, tensor in stand_in.inputs.tensors().items()
                if id(tensor) not in buffers and not self._registry.is_output(tensor)
                if address_of(tensor) not in stand_in.accesses.written
            }
            targets = [n for n, t in inputs.items() if address_of(t) in stand_in.accesses.targets]
            stand_in.unfilled.look(lines, inputs, targets, self._registry.tensors())
        self._replay_lines.add(lines)

    def _synchronize(self) -> None:
        if not self._link.order.emulated:
            torch.cuda.synchronize()

    def _run(self, stand_in: StandIn) -> None:
        registry, stack = self._registry, positions()
        taken_over = stand_in.taken_over(partial(self._is_of_the_same_line, stand_in))
        if not stand_in.runs:
            blocks = [other.block.frame for other in registry]
            stand_in.begin(Survey([*self._roots(stack), *blocks]), registry.is_output)
            self._untrained.note_run(stand_in.place, stand_in.accesses.computed_with)
            self._link.remarks.rerun_places.add(str(stand_in.place))
        stand_in.search_near_replay(stack)
        if unclear := self._gradients.clear(stand_in.assigned_gradients, stand_in.handles.slots):
            self._doubt(stand_in.place, _OVERWRITTEN_GRADIENTS.format(unclear[0]))
        others = registry.in_use_with(stand_in)
        restored = stand_in.inputs.to_restore(
            [other.inputs for other in others], stand_in.changed_by_blocks(others), registry.latest
        )
        restarted = (write.slot for write in stand_in.writes if write.restarts)
        self._set_aside = {slot.key for slot in (*restored, *taken_over, *restarted)}
        random_state = random_state_digest()
        with restoring(restored):
            replaced = stand_in.run(taken_over, registry.latest)
        self._set_aside = set()
        stand_in.hand_over(replaced)
        registry.note_run(stand_in)
        self._gradients.note_run(stand_in.assigned_gradients)
        if random_state != random_state_digest() and stand_in.repeats(random_state, self._updates):
            self._doubt(stand_in.place, _REPEATED_DRAWS)
        if self._link.order.run.is_repeat:
            stand_in.kept.watch(replaced, self._suspect_overwritten)

    def _is_of_the_same_line(self, stand_in: StandIn, value: Any) -> bool:
        found = self._registry.maker_of(value)
        return found is not None and found[0].place == stand_in.place

    def is_left_out(self, route: tuple[str, ...], tensor: Tensor, role: Role) -> bool:
        """Return whether a tensor outside the models cannot be compared with the graphed run's.

        An output need not keep its values until the next replay, since graphs may share memory.
        """
        names = (route[0].rpartition(":")[2], *(step.lstrip(".") for step in route[1:]))
        if not self._set_aside.isdisjoint(names):
            return True
        if not (found := self._registry.maker_of(tensor)):
            return False
        stand_in, output = found
        is_state = role == "copy" or output in stand_in.carried
        return tensor is output.captured or (tensor is output.latest and not is_state)

    def optimizing(self, optimizer: torch.optim.Optimizer, capture: Capture | None) -> None:
        for watcher in (self._gradients, self._untrained) if self._registry.any_added else ():
            watcher.note_optimizer(p for group in optimizer.param_groups for p in group["params"])

    def optimized(self, named: dict[str, Tensor]) -> None:
        self._updates += 1
        self._replay_lines.clear()
        if self._link.remarks.rerun_places:
            self._gradients.note_update(named.values())
            self._untrained.note_update(named)

    def finishing(self) -> None:
        self._link.remarks.untrained = self._untrained.found
        for place, doubts in self._open_doubts.values():
            for text in doubts:
                self._doubt(place, text)

    def _suspect_overwritten(self, subject: str, place: Place) -> None:
        step, suspicions = self._link.recorder.step, self._link.remarks.suspicions
        subject = f"The script keeps an output of a graph, which {subject} at {place}."
        found = Suspicion("overwritten output", step, subject, str(place), place.source)
        if found not in suspicions[-_RECENT_SUSPICIONS:]:
            suspicions.append(found)

    def _doubt(self, place: Place, text: str) -> None:
        gap = Gap("unclear capture", f"For the graph captured at {place}, {text} {_SETTLE}")
        self._link.remarks.add_gap_once(gap)

    def _refuse(self, place: Place, reason: str) -> NoReturn:
        self._link.refuse(
            f"The code captured at {place} cannot be run again without its graph, because "
            f"{reason}. {_OFFER}"
        )


def _retaining(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    def retaining(outputs: Any, gradients: Any, _: bool, *args: Any, **kwargs: Any) -> Any:
        return run_backward(outputs, gradients, True, *args, **kwargs)

    return retaining


def _failure_of(error: Exception, capture: Place, link: Link) -> Failure:
    """Return the failure for an exception that a block raised when it was run again."""
    failure = as_data(error, link.order.run, rank=link.rank).failure
    if not isinstance(failure, Exceptional):
        return failure
    return RerunRaised(
        rank=failure.rank,
        place=failure.place,
        capture=str(capture),
        exception=failure.exception,
        message=failure.message,
    )
