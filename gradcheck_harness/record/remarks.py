"""What a run reports besides its tensors: its replays, its gaps and the signs of mistakes."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.failure import Mistake
from ..core.gaps import Gap
from ..core.origin import SourceLine
from ..devices.engine import StrayWrite
from .probes.events import Trace


class Suspicion(NamedTuple):
    """The sign of a common mistake, which need not have changed any number."""

    mistake: Mistake
    step: int
    """The step in which the sign first appeared."""
    subject: str
    place: str
    line: str


class Draw(NamedTuple):
    """One line's draw from a random generator, a data loader or another iterator."""

    source: str
    number: int
    """Counts the draws from this source, from 1."""
    step: int
    state: int
    """A number that stands for the source's state after the draw."""
    lines: tuple[tuple[str, str], ...]
    """The place and the text of the line, and then those of its callers."""
    by_graph: bool
    """Whether a capture, its warm-up or a replay made the draw."""
    is_on_device: bool
    """Whether the source is the one generator that a replay draws from again."""
    can_be_undone: bool
    is_counter: bool
    """Whether the source is an integer of the script's, such as its position in the data."""


SettingValues = list[float | str | None]
"""The values of one setting of an optimizer, for all of its parameter groups."""


@dataclass
class OptimizerSettings:
    """The class and the settings that an optimizer has in one step, and the line that built it."""

    kind: str
    values: dict[str, SettingValues]
    is_tensor: dict[str, bool]
    place: str
    line: str
    changed_at: dict[str, tuple[str, str]] = field(default_factory=dict)
    """For each setting that has changed since the step before: the line's place and its text."""
    scheduler: str = ""
    is_captured: bool = False
    """Whether a replay made the update."""
    lines_run: frozenset[str] = frozenset()
    """The text of each line that has run outside a capture since the step before."""


@dataclass
class Remarks:
    """What a workload knows of one rank's run, besides its tensors."""

    kernels: dict[str, str] = field(default_factory=dict)
    """For an axis that was left to the library, the value that it chose."""
    stray_write: StrayWrite | None = None
    trace: Trace | None = None
    """What the probes have logged, if the run had any."""
    replays: Counter[str] = field(default_factory=Counter)
    """Replay counts by part and direction, such as `chunk1.layer2 backward`.

    A graphed run must have some.
    """
    unreplayed: Counter[str] = field(default_factory=Counter)
    """By part and direction, the number of calls that replayed no graph."""
    notes: list[str] = field(default_factory=list)
    """Remarks for the reader of a pass. Unlike gaps, they leave nothing unchecked."""
    gaps: list[Gap] = field(default_factory=list)
    overwritten: set[tuple[int, str]] = field(default_factory=set)
    """The steps and names of gradients that changed while nothing should write to them."""

    # Only programs have the rest.
    random_states: list[int] = field(default_factory=list)
    """A digest of torch's generators at each step."""
    lines_run: set[tuple[str, int]] = field(default_factory=set)
    """The file and the number of each watched line that has run."""
    graph_safe_tracker: bool = False
    """Whether Megatron's RNG tracker is of the kind that graphs need."""
    first_capture: int = 0
    """The step in which a graph was first captured."""
    replaying_steps: list[int] = field(default_factory=list)
    optimizers: dict[str, OptimizerSettings] = field(default_factory=dict)
    """If the user gave two commands: each optimizer, by the name of one of its parameters.

    The settings are those of its first step, or of the step that the question `settings` is about.
    """
    draws: list[Draw] = field(default_factory=list)
    depths: dict[str, int] = field(default_factory=dict)
    """Each parameter's position in the whole model, if ranks hold different layers."""
    suspicions: list[Suspicion] = field(default_factory=list)
    unseeded: list[str] = field(default_factory=list)
    """The lines of the script that draw on the clock or the system's entropy."""
    asks_for_gpu: list[str] = field(default_factory=list)
    """The lines that call `torch.cuda.is_available()`, if graphs are emulated."""
    read_after_replay: dict[str, int] = field(default_factory=dict)
    """For each logged value, the first step in which a graph could have affected it."""
    any_graph_trains: bool = False
    """Whether a graph was seen to hold an update, or to pass gradients to a trained weight."""
    unproved_graphs: list[str] = field(default_factory=list)
    """The capture sites of the replayed graphs that were not seen to do either."""
    updates_by_hand: bool = False
    optimizer_unused: bool = False
    """Whether the script built an optimizer and ran a backward pass, but never stepped."""
    rewound_draws: dict[int, str] = field(default_factory=dict)
    """The steps in which the generator was set back after a replay, with that graph's site."""
    advanced_buffers: set[str] = field(default_factory=set)
    """The attribute names of the buffers that the warm-up of a capture changed."""
    rerun_places: set[str] = field(default_factory=set)
    """The captures whose Python the eager run ran again in place of their replays."""
    losses: dict[int, float] = field(default_factory=dict)
    """The loss of each step, in a run that repeats a failure."""
    calls_te: bool = False
    """Whether a script has called TE's `make_graphed_callables`."""
    share_of_gpu: float = 0.0
    """The largest fraction of its GPU's memory that the process has reserved."""
    captured_scheduler: SourceLine | None = None
    """A line that steps a learning-rate scheduler during a capture."""
    replay_line: SourceLine | None = None
    replays_on_side_stream: bool = False
    """Whether `replay_line` replays a graph on another stream than the default one."""
    untrained: dict[str, SourceLine] = field(default_factory=dict)
    """For each parameter that a graph computes with and that never got a gradient: the capture."""

    def add_gap_once(self, gap: Gap) -> None:
        """Note a gap, unless the same gap has been noted before."""
        if gap not in self.gaps:
            self.gaps.append(gap)

    def count_replays(self, part: str, count: int) -> None:
        """Note one call that should have replayed a graph."""
        self.replays[part] += count
        if not count:
            self.unreplayed[part] += 1
