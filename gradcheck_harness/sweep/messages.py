"""What the controller, the fork server and the workers send each other."""

from typing import Any, Literal, NamedTuple

from ..cases.case import Case
from ..failure import Run
from ..judge.results import CaseResult
from ..sources.files import GraphSource

IN_WORKER = "GRADCHECK_IN_WORKER"


class Fork(NamedTuple):
    folder: str
    import_path: list[str]
    environment: dict[str, str]


class Kill(NamedTuple):
    pids: tuple[int, ...]
    wait: bool
    """Whether to wait for their end, and answer with their exit codes."""


class Job(NamedTuple):
    """Work for a worker. All but `warm up` are answered with a `Reply`."""

    task: Literal["check", "fingerprint", "reproducer", "warm up"]
    workload: str
    """`module:class`."""
    case: Case
    source: GraphSource
    result: CaseResult | None = None


class Stepped(NamedTuple):
    """A long case has finished this step of one of its runs."""

    run: Run
    step: int


class Reply(NamedTuple):
    value: Any
    """For a check, None asks for a process that has not touched the GPU."""
    poisoned: bool = False
