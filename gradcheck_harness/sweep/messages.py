"""What the controller, the fork server and the workers send each other."""

from typing import Any, NamedTuple

from ..cases.case import Case
from ..engines.sources import GraphSource

IN_WORKER = "GRADCHECK_IN_WORKER"


class Fork(NamedTuple):
    folder: str
    import_path: list[str]
    environment: dict[str, str]


class Kill(NamedTuple):
    pids: tuple[int, ...]
    wait: bool
    """Whether to wait for their end, and answer with their exit codes."""


class CheckCase(NamedTuple):
    case: Case
    source: GraphSource


class LoadModel(NamedTuple):
    model: str


class Reply(NamedTuple):
    value: Any
    poisoned: bool = False
