"""What the controller, the fork server and the workers send each other."""

from typing import Any, Literal, NamedTuple

from ..core.case import Case
from ..core.reference import Run

IN_WORKER = "GRADCHECK_IN_WORKER"


class Fork(NamedTuple):
    folder: str
    import_path: list[str]
    environment: dict[str, str]


class Kill(NamedTuple):
    pids: tuple[int, ...]
    wait: bool
    """Whether to wait for their end, and answer with their exit codes."""


class Ended(NamedTuple):
    """Asks which of these workers have ended."""

    pids: tuple[int, ...]


class Task(NamedTuple):
    """Work for a worker. All but `warm up` are answered with a `Reply`."""

    action: Literal["check", "fingerprint", "reproducer", "run script", "warm up"]
    case: Case
    source: Any
    """A `GraphSource`, or None for a case that uses none."""
    extra: Any = None
    """For a check, its `Launch`; for a fingerprint, all cases whose models lie in
    one file; for a reproducer, the result to show; for a script, its path."""
    lines: frozenset[int] = frozenset()
    """For a check, the lines of the source to look out for."""


class Stepped(NamedTuple):
    """A case has reached this step of one of its runs, or with 0 begins that run."""

    run: Run
    step: int


class Reply(NamedTuple):
    value: Any
    """For a check, None asks for a process that has not touched the GPU."""
    poisoned: bool = False
    lines: frozenset[int] = frozenset()
    """Lines of the source that ran, if any were asked about."""
