"""The settings, besides its axes, with which a case's processes are started."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Function(NamedTuple):
    """A training function, which runs in place of a command."""

    pickled: bytes
    takes_graphs: bool
    """Whether it has an argument that turns its graphs on and off."""


@dataclass(frozen=True)
class Launch:
    """What the controller tells a trainer that starts processes of its own."""

    environment: dict[str, str]
    """The caller's environment. A worker's own is limited to one thread and one GPU."""
    gpus: tuple[str, ...]
    """The GPUs to use, each as `CUDA_VISIBLE_DEVICES` names it."""
    timeout: float
    """How many seconds a run may go without an optimizer step."""
    logs: str = ""
    """The folder for each run's output. It is text, because a `Path` that one version of Python
    has pickled may not load in another."""
    function: Function | None = None
    in_place: bool = False
    """Whether the runs may change the user's real files."""
    brief: bool = False
    """Whether it is enough to know that the runs differ, which takes two runs instead of four."""
    imported_with: tuple[str, ...] = ()
    """The variables that the fork server set before its imports, and that are not the caller's."""
    has_room_for_both: bool = False
    """Whether enough cores and memory are idle to run the reference and the graphs at once."""
    lacks_gpu: bool = False
    """Whether graphs are emulated for want of a GPU, and not because the user has chosen that."""
    tree: str = ""
    """The folder with the snapshot of the case's `tree`, if it has one."""
    watched_lines: Mapping[str, frozenset[int]] = field(default_factory=dict)
    """By file, the lines whose execution is to be reported."""
