"""One graph's stand-in, which runs the captured block where the script replays the graph."""

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import Tensor

from ....record.exceptions import is_framework
from ....record.live.places import Place, syntax_nodes
from ..recording.slots import MISSING, Slot
from ..recording.variables import address_of, version_of
from .blocks import Block, CannotRerun, Position
from .handles import Handles
from .inputs import Inputs
from .kept import KeptOutputs
from .scope import HostGenerators, Modes, execute
from .survey import Survey
from .unfilled import UnfilledInputs
from .untrained import Computations
from .writes import BlockOutput, Replaced, Resize, Write, follow, is_tensor, tensors_of

_ReplayLine = tuple[CodeType, int, bool]
"""A line that replays, and whether the function that captured is still running."""
_LOCK = "_is_locked"  # tensordict locks a graph's output after the capture, and the block sets it.


@dataclass(eq=False)
class StandIn:
    """What is needed to run one captured block again."""

    place: Place
    block: Block
    modes: Modes
    generators: HostGenerators
    accesses: Computations
    inputs: Inputs
    writes: list[Write]
    runs: int = 0
    kept: KeptOutputs = field(default_factory=KeptOutputs)
    unfilled: UnfilledInputs = field(default_factory=UnfilledInputs)
    carried: set[BlockOutput] = field(default_factory=set)
    """The outputs that the next run reads, such as a running average."""
    _read_first: set[str] = field(default_factory=set)
    _replay_lines: set[_ReplayLine] = field(default_factory=set)
    _latest_line: _ReplayLine | None = None
    _last_draw: tuple[int, int] = (0, 0)
    _restart_versions: dict[Write, list[int]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.outputs = [output for write in self.writes for output in write.outputs]
        self.handles = Handles(self.outputs)
        self.assigned_gradients = [
            w for w in self.writes if w.slot.is_gradient and w.before is None
        ]

    @property
    def _records_autograd(self) -> bool:
        return any(self.accesses.computed_with.values())

    def note_constants(self, before: Survey) -> None:
        """Note the settings from before the capture that belong to the graph for good.

        Those include the variables of a loop that captures one graph after another. Also, a
        graph for evaluation is captured in evaluation mode, and the script need not switch to
        that mode again for a replay.
        """
        for name in self.block.loop_variables - self.block.assigned:
            slot = Slot.variable(self.block.frame, name)
            self.inputs.constants[slot] = before.value(slot)
        for holder, key, value in before.slots():
            if value is False and key == "training" and not self._records_autograd:
                self.inputs.constants[Slot(holder, key)] = value
        for holder in before.holders():
            attributes = before.items_of(holder).get("__dict__", {})
            if hasattr(type(holder), _LOCK) and not before.items_of(attributes).get(_LOCK):
                self.inputs.constants[Slot(attributes, _LOCK)] = False

    def read_before_assigning(self, write: Write) -> list[Tensor]:
        """Return the tensors that the graph read from a slot which it then assigned to."""
        if isinstance(write, Resize):
            return []
        found = tensors_of(write.before)
        return [tensor for _, tensor in found if address_of(tensor) in self.accesses.read]

    def begin(self, survey: Survey, is_output: Callable[[Any], bool]) -> None:
        """Prepare for the first run, given all that the script holds now.

        Where the block replaces a tensor that it has read, the script may still hold the old one,
        in order to fill it: that is an input. Otherwise it is state, which each run passes on.
        A value that the block replaces by one of another type cannot be passed on either.
        """
        self.handles.search(survey)
        held = set(map(address_of, survey.tensors()))
        for write in self.writes:
            read = self.read_before_assigning(write)
            write.restarts = any(is_output(t) or address_of(t) in held for t in read)
            if write.restarts and not any(map(is_output, read)):
                self._restart_versions[write] = list(map(version_of, read))
            write.restarts |= write.slot in self.inputs.variables and write.changes_type
            self.carried.update(write.outputs if read and not write.restarts else ())
            write.undo()

    def search_near_replay(self, stack: Sequence[Position]) -> None:
        """Look for more handles, the first time that a line replays the graph.

        A function that captures often replays at once, and stores the outputs only afterwards. So
        the search is repeated when that function has returned.
        """
        caller = next((p for p in stack if not is_framework(p.frame.f_code.co_filename)), stack[0])
        line = caller.frame.f_code, caller.line, any(p.frame is self.block.frame for p in stack)
        if self.runs and line not in self._replay_lines and not self._follows_directly(line):
            self.handles.search(Survey([caller.frame], follows_globals=False))
        self._replay_lines.add(line)
        self._latest_line = line

    def _follows_directly(self, line: _ReplayLine) -> bool:
        """Return whether a line replays after the previous one, with no loop begun in between.

        A name that takes an output between two such lines is meant to keep the first replay's
        values, as for two views of one batch.
        """
        code, number, in_block = line
        if not self._latest_line or self._latest_line[::2] != (code, in_block):
            return False
        earlier = self._latest_line[1]
        return earlier < number and not any(
            earlier < loop.lineno <= number <= (loop.end_lineno or 0)
            for loop in syntax_nodes(code.co_filename)
            if isinstance(loop, ast.For | ast.While)
        )

    def changed_by_blocks(self, others: Sequence["StandIn"]) -> set[Slot]:
        """Return the slots whose changes come from captured code, and must be seen by this block.

        Another block's variable does not count if it merely has the name of one of this block's.
        """
        theirs = (write for other in others for write in other.writes)
        shared = (w for w in theirs if not w.outputs or w.slot not in self.inputs.variables)
        return {write.slot for write in (*self.writes, *shared)}

    def repeats(self, random_state: int, updates: int) -> bool:
        """Note that a run drew from this state. Return whether an earlier step's run did too."""
        (state, then), self._last_draw = self._last_draw, (random_state, updates)
        return state == random_state and then != updates and self._records_autograd

    def never_filled(self) -> list[str]:
        """Return the names of the slots that were taken for inputs, but have never changed."""
        tensors = [
            write
            for write, versions in self._restart_versions.items()
            if versions == [*map(version_of, self.read_before_assigning(write))]
        ]
        numbers = [w for w in self.writes if w.restarts and type(w.before) in (int, float)]
        read = [write for write in numbers if write.slot.key in self._read_first]
        return [write.name for write in (*tensors, *read) if self.runs > 1]

    def taken_over(self, is_of_a_sibling: Callable[[Any], bool]) -> dict[Slot, Any]:
        """Return the block's variables that the script now uses for something else."""
        writes = (
            w for w in self.writes if w.slot in self.inputs.variables and not w.is_untouched()
        )
        values = {write.slot: write.slot.get() for write in writes}
        return {slot: value for slot, value in values.items() if not is_of_a_sibling(value)}

    def run(self, taken_over: dict[Slot, Any], latest: Callable[[Any], Any]) -> Replaced:
        """Run the block, and return each output together with the tensor that it was before.

        `latest` replaces any graph's outputs in a value by their latest counterparts.
        """
        for write in self.writes:
            if write.restarts:
                write.slot.set(latest(write.before))
            write.prepare()
        with self.modes.restored(), self.generators.in_use():
            self._read_first = execute(self.block)
        replaced = [pair for write in self.writes for pair in self._collect(write)]
        restarted = {write.slot for write in self.writes if write.restarts}
        for slot, value in taken_over.items():
            if slot.key not in self._read_first or slot in restarted:
                slot.set(value)
        self.runs += 1
        return replaced

    def hand_over(self, replaced: Replaced) -> None:
        """Point the script's handles to the outputs of the run that has just ended."""
        self.handles.redirect(replaced)
        self.inputs.note_versions()

    def _collect(self, write: Write) -> Iterator[tuple[BlockOutput, Tensor]]:
        """Take in what a run has assigned to a slot. Yield each output and its previous tensor."""
        value = write.collect()
        for output in write.outputs:
            if is_tensor(new := follow(value, output.path)):
                previous, output.latest = output.latest, new
                output.fill()
                yield output, previous
            elif not self.runs and value is MISSING:
                raise CannotRerun(f"it assigns to `{write.name}` only during a capture")


@contextmanager
def restoring(values: dict[Slot, Any]) -> Iterator[None]:
    """Give slots these values for the length of the block."""
    current = {slot: slot.get() for slot in values}
    for slot, value in values.items():
        slot.set(value)
    try:
        yield
    finally:
        for slot, value in current.items():
            slot.set(value)
