"""Watching every capture and replay in the process, and recording what belongs to each."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...core.gaps import Gap
from ...core.patches import always, patch
from ...core.wording import counted
from ..digest import prepare_for_capture
from .compiler import uncompiled
from .imports import patch_on_import
from .link import Link
from .places import Place, frames, here, user_frames

Maker = Literal["hand", "callables", "compiler", "tuner"]
Samples = list[tuple[torch.nn.Module, Any]]
"""The modules that are given to `make_graphed_callables`, with their sample arguments."""
_NAMED_CALLERS = 4
_MAKERS: dict[str, Maker] = {
    "/torch/_inductor/cudagraph_trees.py": "compiler",
    "/torch/_inductor/compile_fx.py": "compiler",
    "/torch/_dynamo/backends/cudagraphs.py": "compiler",
    "/torch/_inductor/runtime/benchmarking.py": "tuner",
    "/triton/testing.py": "tuner",
}


@dataclass(eq=False)
class Use:
    """What is known of one graph. It outlives the graph, and holds none of its memory."""

    site: str
    """The place of the capture. One run proves all graphs of a site together."""
    must_replay: bool
    """False for a backward graph, which a callable that is only evaluated never needs."""
    replays: int = 0
    trains: bool = False
    """Whether the graph holds an update, or takes part in a backward pass to a trained weight."""
    leaves: set[int] = field(default_factory=set)
    """The ids of the tensors that got gradients in the graph's latest backward pass."""


class Uses:
    """The uses of all graphs of one process."""

    def __init__(self) -> None:
        self.all: list[Use] = []
        self._in_backward: set[Use] | None = None
        self._awaiting_update: set[Use] = set()

    def note_replay(self, use: Use) -> None:
        """Count a replay, and note whether it is part of a backward pass."""
        use.replays += 1
        if self._in_backward is not None and not use.trains:
            self._in_backward.add(use)

    def begin_backward(self, being_captured: Use | None) -> None:
        """Start collecting the graphs that take part in a backward pass."""
        self._in_backward = {being_captured} if being_captured else set()

    def end_backward(self, leaves: Callable[[], list[Tensor]]) -> None:
        """Note which tensors the pass reached. `leaves` is slow, so it is called only if needed."""
        uses, self._in_backward = self._in_backward or set(), None
        for use in uses:
            use.leaves = set(map(id, leaves()))
        self._awaiting_update |= uses

    def note_trained(self, weights: Iterable[Tensor]) -> None:
        """Mark as training each replayed graph whose backward pass reached an updated weight."""
        ids = set(map(id, weights)) if self._awaiting_update else set()
        for use in [use for use in self._awaiting_update if use.replays and use.leaves & ids]:
            use.trains, use.leaves = True, set()
            self._awaiting_update.remove(use)

    def gaps(self) -> list[Gap]:
        """Return a gap for each site with a graph that was never replayed."""
        captured = Counter(use.site for use in self.all if use.must_replay)
        idle = Counter(use.site for use in self.all if use.must_replay and not use.replays)
        texts = (
            f"{count} of the {counted(captured[site], 'graph')} captured at {site} never replayed."
            if count < captured[site]
            else f"The graphs captured at {site} were never replayed."
            for site, count in idle.items()
        )
        return [Gap("idle graph", text) for text in texts]

    def unproved(self) -> list[str]:
        """Return each site whose graphs were replayed, but were not seen to affect training."""
        replayed = [use for use in self.all if use.replays]
        proved = {use.site for use in replayed if use.trains}
        return list(dict.fromkeys(use.site for use in replayed if use.site not in proved))


@dataclass(eq=False)
class Capture:
    """One graph that the program has captured."""

    maker: Maker
    place: Place
    use: Use
    preparations: list[Callable[[], None]] = field(default_factory=list)
    """Functions that the recorder calls just before each replay."""
    actions: list[Callable[[], None]] = field(default_factory=list)
    """Functions that record, after each replay, what Python would have recorded without a graph."""
    stand_in: Callable[[], None] | None = None
    """What the eager run does in place of a replay."""

    @property
    def label(self) -> str:
        """The name under which reports count this graph's replays."""
        return "torch.compile" if self.maker == "compiler" else f"graphs of {self.place}"


class Onlooker:
    """A listener for graphs and optimizer calls. Subclasses override the events that they need.

    It is not told of the graphs of `torch.compile` or of autotuners.
    """

    def making_callables(self, samples: Samples) -> None:
        """Called before `make_graphed_callables` runs."""

    def made_callables(self) -> None:
        """Called after `make_graphed_callables` has returned or raised."""

    def capturing(self, capture: Capture) -> None:
        """Called just after a capture begins. GPU work started here becomes part of the graph."""

    def closing(self, capture: Capture) -> None:
        """Called just before a capture ends. GPU work started here becomes part of the graph."""

    def captured(self, capture: Capture) -> None:
        """Called just after a capture has ended."""

    def replaying(self, capture: Capture) -> None:
        """Called just before each replay."""

    def replayed(self, capture: Capture) -> None:
        """Called just after each replay."""

    def optimizing(self, optimizer: torch.optim.Optimizer, capture: Capture | None) -> None:
        """Called when Python calls an optimizer's `step`. In a capture, that is only once."""

    def optimized(self, named: dict[str, torch.Tensor]) -> None:
        """Called after each update of these weights, whether Python or a graph has made it."""

    def new_parameters(self, parameters: list[torch.Tensor]) -> None:
        """Called when these parameters are added to an optimizer."""

    def finishing(self) -> None:
        """Called before the process sends its final remarks to the worker."""


class Graphs:
    """Patches torch's graph classes, and tells the onlookers of each capture and replay."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self.onlookers: list[Onlooker] = []
        self.uses = Uses()
        self.sample_inputs = WeakIdKeyDictionary()
        """The sample arguments of `make_graphed_callables`, which become the graphs' inputs."""
        self.current: Capture | None = None
        self.in_callables = self.is_unseen = self.any_captured = False
        self.reset()
        self._forwards_to_come: float = 0
        watchers = {
            "capture_begin": partial(_around, self._capture_begin),
            "capture_end": partial(_around, self._capture_end),
            "replay": partial(_around, self._replay),
        }
        patch("CUDA graphs", watchers)
        # A subclass of CUDAGraph, such as the emulated class, is already watched through its base.
        if not issubclass(getattr(torch.accelerator, "Graph", object), torch.cuda.CUDAGraph):
            patch("accelerator graphs", watchers)
        if not link.order.run.graphs:
            patch_on_import("compiled code without graphs", always(_run_without_graph))
            # Dynamo uses the answer only to decide whether to log a hint.
            patch_on_import("static gradients", always(lambda _: True))

    def reset(self) -> None:
        """Forget all replays. A forked child calls this, since it has made none."""
        self.any_replayed = False
        self.new_replays: Counter[str] = Counter()
        """The replays since the last update, by label. Those after the final update prove nothing.
        """

    @contextmanager
    def making_callables(self, forwards: float) -> Iterator[None]:
        """Mark a call of `make_graphed_callables`. Its first `forwards` graphs are forward ones."""
        self.in_callables, self._forwards_to_come = True, forwards
        try:
            yield
        finally:
            self.in_callables = False

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Mark the recorder's own work in a capture, whose reads are not the script's."""
        was_unseen, self.is_unseen = self.is_unseen, True
        try:
            yield
        finally:
            self.is_unseen = was_unseen

    def now_or_at_replay(self, action: Callable[[], None]) -> None:
        """Run the action now or, during a capture, after each replay of that graph."""
        if self.current:
            self.current.actions.append(action)
        else:
            action()

    def _maker(self) -> Maker:
        if self.in_callables:
            return "callables"
        files = (frame.f_code.co_filename for frame in frames())
        return next((m for f in files for end, m in _MAKERS.items() if f.endswith(end)), "hand")

    def _capture_begin(self, graph: Any, begin: Callable[[], None]) -> None:
        maker = self._maker()
        capture = graph.gradcheck_capture = Capture(maker, here(), self._new_use(maker))
        if capture.maker in ("compiler", "tuner"):
            self.any_captured |= capture.maker == "compiler"
            return begin()
        self._refuse_unfit(capture)
        prepare_for_capture(
            torch.device("cpu" if self._link.order.emulated else torch.cuda.current_device())
        )
        self.any_captured = True
        begin()
        self.current = capture
        for onlooker in self.onlookers:
            onlooker.capturing(capture)
        return None

    def _new_use(self, maker: Maker) -> Use:
        if maker in ("compiler", "tuner"):
            use = Use("torch.compile", must_replay=False)
        else:
            places = list(dict.fromkeys(str(Place.of(frame)) for frame in user_frames()))
            callers = f" (called from {', '.join(places[1:_NAMED_CALLERS])})" if places[1:] else ""
            use = Use("".join(places[:1]) + callers, maker == "hand" or self._forwards_to_come > 0)
            self._forwards_to_come -= 1
        self.uses.all.append(use)
        return use

    def _refuse_unfit(self, capture: Capture) -> None:
        """End the run with a usage failure if this capture makes the check impossible."""
        order = self._link.order
        if not order.run.graphs and order.two_commands:
            self._link.refuse(
                f"The eager run captures a graph at {capture.place}. It must train without one."
            )
        if not order.emulated and not torch.cuda.memory_allocated():
            self._link.refuse(
                f"The script captures a graph at {capture.place} with no tensor on the GPU. Move "
                "its model there, or pass --device cpu to emulate its graphs."
            )

    def _capture_end(self, graph: Any, end: Callable[[], None]) -> None:
        capture, self.current = self.current, None
        for onlooker in reversed(self.onlookers) if capture else ():  # They leave nested modes.
            onlooker.closing(graph.gradcheck_capture)
        end()
        if capture and capture.maker == "callables" and capture.use.leaves:
            capture.use.must_replay = False  # It holds a backward pass.
        for onlooker in self.onlookers if capture else ():
            onlooker.captured(graph.gradcheck_capture)

    def _replay(self, graph: Any, replay: Callable[[], None]) -> None:
        capture: Capture | None = vars(graph).get("gradcheck_capture")
        if capture is None or capture.maker == "tuner":
            return replay()
        if capture.stand_in:
            capture.use.replays += 1
            return capture.stand_in()
        if not self._link.order.run.graphs:
            self._link.refuse(
                "The script's torch.compile replays graphs in a way that cannot be turned off from "
                'outside. Give the same training without graphs as --eager "COMMAND".'
            )
        if capture.use.site == self._link.order.request.skipped_graphs:
            return None
        onlookers = self.onlookers if capture.maker != "compiler" else []
        for preparation in capture.preparations:
            preparation()
        for onlooker in onlookers:
            onlooker.replaying(capture)
        replay()
        for onlooker in onlookers:
            onlooker.replayed(capture)
        self.any_replayed = True
        self.new_replays[capture.label] += 1
        self.uses.note_replay(capture.use)
        for action in capture.actions:
            action()
        return None


def _around(watch: Callable[..., None], method: Callable[..., None]) -> Callable[..., None]:
    @wraps(method)
    def watched(graph: Any, *args: Any, **kwargs: Any) -> None:
        watch(graph, lambda: method(graph, *args, **kwargs))

    return uncompiled(watched)


def _run_without_graph(manager: Any, inputs: Any, function: Any) -> Any:
    """Run a compiled function in the way that Inductor runs one that it cannot graph.

    Inductor has a setting for this, but settings are part of its cache key. With a patch, the two
    runs share one compilation, and therefore the same kernels.
    """
    return manager.ids_to_funcs[function].model(inputs)
