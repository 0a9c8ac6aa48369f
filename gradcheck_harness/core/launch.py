"""What a case that is a program needs of its caller, beyond its axes."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Launch:
    environment: dict[str, str]
    """The caller's own. A worker's has one thread and one GPU."""
    gpus: tuple[str, ...]
    """Each as `CUDA_VISIBLE_DEVICES` names it."""
    timeout: float
    """The seconds that it may go without an optimizer step."""
    logs: Path | None = None
    """The folder for each run's output."""
    function: bytes | None = None
    """A pickled training function, which runs in place of the command."""
    in_place: bool = False
    """Whether the runs may change the user's real files."""
    brief: bool = False
    """Whether it is enough to know that the runs differ, which takes two and not four."""
    imported_with: tuple[str, ...] = ()
    """The variables that the worker has from the first jobs, and not from the caller."""
    has_room_for_both: bool = False
    """Whether cores and memory are idle, so that the eager and the graphed run may be at once."""
