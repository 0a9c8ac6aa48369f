"""The recorder that a workload hands its tensors to. It keeps full tensors only on request."""

from collections.abc import Callable, Collection, Container, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ..core.failure import TensorKind
from ..core.limits import STEPS_IN_MEMORY, TIMED_STEPS
from ..core.results import AT_END
from ..devices.engine import DTYPES
from .digest import Digest, PendingDigests
from .probes.events import Probing
from .remarks import Remarks

PairedRole = Literal[
    "optimizer", "buffer", "parameter", "copy", "loose", "replaced", "logged", "final"
]
"""What a program produces besides its gradients and updates. One run may have such a tensor where
the other has none, so it is compared in the steps in which both have it.

`optimizer`: an optimizer's state. `buffer`: a module's buffer. `parameter`: a module's parameter
that the step did not update. `copy`: a tensor like a weight, outside any module. `loose`: any other
tensor that training changes in place. `replaced`: an attribute or an item that is given new
tensors, and whose differences are only a gap. `logged`: what one line read back. `final`: a trained
weight at the end."""
PAIRED_ROLES = frozenset(get_args(PairedRole))

Role = Literal[
    "value", "initial", "attribute", "hook_calls", "later", "shares", "scaled", "start", PairedRole
]
"""How a recorded tensor is used in the comparison.

`initial` is state before the first step, which counts only if it has an effect. `attribute` is
state that may use NaN as a marker. `hook_calls` counts a gradient hook's calls. `later` is a value
recorded again at the last moment when it must be valid. `scaled` is a gradient that a loss scaler
discards if it is not finite.

Two roles are only evidence, and are not compared. `shares` has one row for each microbatch, and the
rows sum to a gradient. `start` is a weight before its update.
"""

Question = Literal[
    "shares", "overwrites", "frees", "mistakes", "draws", "settings", "unwritten", "waits"
]
"""The extra evidence for which a failing case is rerun. A workload may ignore a question.

`shares` also asks for `Remarks.unseeded`. `unwritten` fills new memory with NaN, which shows the
tensors that a program has only partly written. `waits` waits for the GPU around each replay.
"""


class Key(NamedTuple):
    """Identifies one recorded tensor within a step."""

    name: str
    kind: TensorKind
    rank: int = 0
    role: Role = "value"

    @property
    def stem(self) -> str:
        """The tensor's name without the suffix that marks its value at the end of the run."""
        return self.name.removesuffix(AT_END)


@dataclass(frozen=True)
class Request:
    """What the judge wants of one run, beyond digests."""

    whole: Collection[int] = ()
    """The steps whose tensors are kept."""
    question: Question | None = None
    about: Container[int] = ()
    """The steps that the question is about."""
    probing: Probing | None = None
    keys: Container[tuple[str, TensorKind, int]] | None = None
    """For a program: the names, kinds and ranks of the tensors to keep, if not all."""
    last_step: int = 0
    """For a program: the step after which it is ended, if any."""
    reseed: bool = False
    """For a program: reseed torch at each step, and undo the random draws of a capture."""
    compares_graphs: bool = True
    """False if neither this run nor the one that it is compared with has graphs."""
    has_tolerance: bool = False
    """For a program: whether error sizes matter, so that a checksum cannot replace the values."""
    skipped_graphs: str = ""
    """For a program: a site whose graphs do nothing when replayed, to see what depends on them."""
    graphs_off: bool = False
    """For a graphed program with an eager command of its own: run it with its graphs turned off."""
    undone_draws: Container[tuple[str, int]] = ()
    """For the question `draws`: the source and number of each draw after which to rewind."""


class Step(NamedTuple):
    """One rank's record of one step, with the tensors in the order in which they were produced."""

    rank: int
    number: int
    digests: dict[Key, Digest | None]
    whole: dict[Key, Tensor | None] | None


Keep = Callable[[Key], bool]


@dataclass
class Snapshot:
    """Many tensors digested in place at one moment, even inside a graph.

    It holds their pending digests, and full copies of those that are to be kept.
    """

    keys: list[Key]
    present: list[Key | None]
    """The key of each digest, or None for one that is no longer wanted."""
    digests: PendingDigests
    copies: dict[Key, Tensor | None]
    _done: list[torch.cuda.Event] = field(default_factory=list)

    @classmethod
    def take(cls, tensors: Mapping[Key, Tensor | None], keep: Keep, in_graph: bool) -> "Snapshot":
        """Digest the tensors, and copy those that `keep` selects.

        A snapshot taken inside a graph is refilled at each replay. Call `after_replay` to get the
        one to record.
        """
        present = {key: tensor for key, tensor in tensors.items() if tensor is not None}
        copy = Tensor.clone if in_graph else _to_host
        copies = {key: t if t is None else copy(t) for key, t in tensors.items() if keep(key)}
        made = cls(list(tensors), list(present), PendingDigests(list(present.values())), copies)
        return made if in_graph else made._marked()

    def after_replay(self, keep: Keep) -> "Snapshot":
        """Return the values of the latest replay, as a snapshot that later replays leave alone."""
        copies = {
            key: t if t is None else _to_host(t) for key, t in self.copies.items() if keep(key)
        }
        return Snapshot(self.keys, self.present, self.digests.copy(), copies)._marked()

    def only(self, is_wanted: Keep) -> "Snapshot":
        """Return the part of the snapshot whose keys are wanted."""
        return self.renamed(lambda key: key if is_wanted(key) else None)

    def renamed(self, rename: Callable[[Key], Key | None]) -> "Snapshot":
        """Return the same tensors under new keys. A key that `rename` maps to None is dropped."""
        new = {key: renamed for key in self.keys if (renamed := rename(key))}
        copies = {new[key]: tensor for key, tensor in self.copies.items() if key in new}
        present = [key and new.get(key) for key in self.present]
        return Snapshot(list(new.values()), present, self.digests, copies, self._done)

    def fetch(self) -> dict[Key, Digest]:
        """Return the digests. This waits for the snapshot, but not for the script's later work."""
        for event in self._done:
            event.synchronize()
        with ExitStack() as streams:
            for device in self.digests.gpus:
                streams.enter_context(torch.cuda.stream(_stream_for_fetching(device)))
            digests = zip(self.present, self.digests.fetch(), strict=True)
        return {key: digest for key, digest in digests if key}

    def _marked(self) -> "Snapshot":
        """Record an event after the snapshot's work, since another stream fetches the results."""
        self._done = [
            torch.cuda.current_stream(device).record_event() for device in self.digests.gpus
        ]
        return self


@cache
def _stream_for_fetching(device: torch.device) -> torch.cuda.Stream:
    """Return a high-priority stream, which is from another pool than most scripts' streams."""
    return torch.cuda.Stream(device, priority=-1)


def _to_host(tensor: Tensor) -> Tensor:
    """Copy a tensor to the host without waiting, since a wait could hide a race in the script."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class Recorder:
    """Records one rank of one run, and delivers its steps in order, a few at a time."""

    def __init__(self, rank: int, request: Request, deliver: Callable[[Step], None]) -> None:
        self.rank, self.step, self.remarks = rank, 1, Remarks()
        self.question = request.question
        self._request, self._deliver = request, deliver
        self._snapshots: list[Snapshot] = []
        self._of_waiting_steps: dict[int, list[Snapshot]] = {}
        self._tensors: dict[Key, Tensor | None] = {}
        self._borrowed: dict[Key, Tensor] = {}
        self._waiting: list[Step] = []
        self._undigested: list[tuple[Step, Key, Tensor]] = []
        self._pending: list[tuple[list[tuple[Step, Key]], PendingDigests]] = []

    @property
    def asked(self) -> bool:
        """Whether the question is about the step that is under way."""
        return self.step in self._request.about

    def add(
        self,
        name: str,
        kind: TensorKind,
        value: Tensor | None,
        role: Role = "value",
        settled: bool = False,
    ) -> None:
        """Record the tensor as it is now. A name may occur only once for each step and role.

        With `settled`, the caller promises not to change the tensor before `end_step`, which saves
        a copy.
        """
        key = Key(name, kind, self.rank, role)
        if key in self._tensors:
            raise ValueError(f"{name} was recorded twice in step {self.step}")
        if value is None:
            self._tensors[key] = None
        elif settled and value.layout == torch.strided and value.dtype in DTYPES.values():
            self._tensors[key] = self._borrowed[key] = value.detach()
        else:
            value = value.detach() if value.requires_grad else value
            self._tensors[key] = value.clone() if value.layout == torch.strided else dense(value)

    def add_snapshot(self, snapshot: Snapshot) -> None:
        """Record tensors that were digested in place, because copies would not fit in memory."""
        self._snapshots.append(snapshot)

    def end_step(self) -> None:
        """End the current step. Its digests may be delivered later, together with other steps."""
        tensors, borrowed, self._tensors, self._borrowed = self._tensors, self._borrowed, {}, {}
        if borrowed and self.step in self._request.whole:
            copies = torch._foreach_mul(list(borrowed.values()), 1)  # one launch for them all
            tensors.update(zip(borrowed, copies, strict=True))
        compared = {key: tensor for key, tensor in tensors.items() if key.role != "shares"}
        whole = tensors if self.step in self._request.whole else None
        step = Step(self.rank, self.step, dict.fromkeys(compared), whole)
        self._waiting.append(step)
        self._undigested += [(step, key, t) for key, t in compared.items() if t is not None]
        for snapshot in self._snapshots:
            step.digests.update(dict.fromkeys(snapshot.keys))
            if whole is not None:
                whole.update(snapshot.copies)
        self._of_waiting_steps[self.step], self._snapshots = self._snapshots, []
        if whole is None:  # Kept tensors can wait, and share kernels with later steps.
            self._digest()
        held = sum(step.whole is not None for step in self._waiting)
        if self.step % TIMED_STEPS == 0 or held >= STEPS_IN_MEMORY:
            # A GPU that is still at work on this step's snapshots is not waited for.
            self._flush(spare_last=bool(self._of_waiting_steps[self.step]))
        self.step += 1

    def finish(self) -> Remarks:
        """Deliver the remaining steps and return the remarks. Call this after the last step."""
        if self._tensors or self._snapshots:
            raise ValueError(f"step {self.step} has tensors, and was never ended")
        self._flush(spare_last=False)
        return self.remarks

    def _digest(self) -> None:
        places = [(step, key) for step, key, _ in self._undigested]
        self._pending.append((places, PendingDigests([t for *_, t in self._undigested])))
        self._undigested = []

    def _flush(self, spare_last: bool) -> None:
        self._digest()
        for places, pending in self._pending:
            for (step, key), digest in zip(places, pending.fetch(), strict=True):
                step.digests[key] = digest
        self._pending = []
        while len(self._waiting) > (1 if spare_last else 0):
            step = self._waiting.pop(0)
            for snapshot in self._of_waiting_steps.pop(step.number):
                step.digests.update(snapshot.fetch())
            self._deliver(step)


def dense(tensor: Tensor) -> Tensor:
    """Return a sparse tensor in dense form, with the same result on every call.

    Repeated entries are summed first, because `to_dense` on a GPU adds them in any order.
    """
    return (tensor.coalesce() if tensor.is_sparse else tensor).to_dense()
