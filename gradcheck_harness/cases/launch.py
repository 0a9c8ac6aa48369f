"""What a case that is a user's program needs of its caller, beyond its axes."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Launch:
    environment: dict[str, str]
    """The caller's own. A worker's has one thread and one GPU."""
    gpus: int
    timeout: float
    """The seconds that it may go without an optimizer step."""
    logs: Path | None = None
    """The folder for each run's output."""
    function: bytes | None = None
    """A pickled training function, which runs in place of the command."""
