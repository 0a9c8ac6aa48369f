"""What the controller, the fork server and the workers send each other."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from ..core.case import Case
from ..core.reference import Run
from ..sources.runtimes import Runtime

IN_WORKER = "GRADCHECK_IN_WORKER"
BeforeImports = Callable[[], Callable[[], None]]
"""Starts work in a new fork server, for the first worker to take over. It must be picklable.

It returns a function that the server calls after each fork.
"""


class Fork(NamedTuple):
    """Asks the fork server for a new worker."""

    folder: str
    import_path: list[str]
    """The folders to search before those of the fork server."""
    environment: dict[str, str]


class Kill(NamedTuple):
    """Asks the fork server to kill these workers."""

    pids: tuple[int, ...]
    wait: bool
    """Whether to wait for the workers to end, and answer with their exit codes."""


class Ended(NamedTuple):
    """Asks the fork server which of these workers have ended."""

    pids: tuple[int, ...]


class WorkerTask(NamedTuple):
    """Work for a worker. All but `warm up` are answered with a `Reply`."""

    action: Literal[
        "check", "fingerprint", "inspect", "reproducer", "run script", "try extension", "warm up"
    ]
    case: Case
    source: Any
    """A `GraphSource`, or None for a case that uses none."""
    extra: Any = None
    """The action's argument.

    That is a `Launch` for `check` and `inspect`, all cases whose models are in one file for
    `fingerprint`, the result to show for `reproducer`, and the script's path for `run script`.
    """

    @property
    def runtime(self) -> Runtime:
        """The runtime whose worker must carry out the task."""
        runtime: Runtime = self.source.runtime if self.source else Runtime()
        return runtime


class Stepped(NamedTuple):
    """Reports that a run has reached this step. Step 0 means that the run is starting."""

    run: Run
    step: int


class ScriptEnd(NamedTuple):
    """How a reproducer ended, which is the answer to `run script`."""

    kind: Literal["passed", "found a difference", "raised", "crashed"]
    last_line: str
    """Its last line of output, or its exception as `CLASS: MESSAGE`."""


class Reply(NamedTuple):
    """A worker's answer to a task."""

    value: Any
    """The task's result. For a check, None asks for a process that has not initialised CUDA."""
    poisoned: bool = False
    lines: frozenset[tuple[str, int]] = frozenset()
    """The file and the number of each watched line that ran."""
