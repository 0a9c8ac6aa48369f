"""What a workload tells the parts that plan, schedule and report. It needs no torch."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

from .case import Case
from .catalog import DEFAULT_WORKLOAD, WORKLOADS, load_workload
from .failure import Failure, Unstable, WrongNumbers
from .known_defect import KnownDefect
from .reference import Reference
from .results import CaseResult, RunInfo, Status
from .wording import Wording, verify_command

_STATUSES: dict[type[Failure], Status] = {WrongNumbers: "fail", Unstable: "unstable"}


class Workload:
    """A kind of training that can be checked. Each has a folder, and a line in `catalog`."""

    case_type: ClassVar[type[Case]]
    trainer: ClassVar[str]
    """The workload's `judge.trainer.Trainer`, as `module:class`. Only workers import it."""
    investigation: ClassVar[str] = "gradcheck_harness.search.investigation:Investigation"
    """The class that shrinks failing cases and writes them up, as `module:class`."""
    references: ClassVar[Sequence[Reference]] = (Reference(),)
    """A case is compared with the first of these that applies to it."""
    wording: ClassVar[Wording] = Wording()
    known_defects: ClassVar[Sequence[KnownDefect]] = ()
    trains_in_worker: ClassVar[bool] = True
    """False if each run is a set of new processes, which the trainer starts and times itself."""
    default_jobs: ClassVar[int | None] = None
    """How many cases run at once unless the user says. None means as many as the machine allows."""

    def commands(self) -> Mapping[str, Callable[..., None]]:
        """Return the workload's own subcommands of `gradcheck`, by name."""
        return {}

    def reference(self, case: Case) -> Reference:
        """Return what the case's graphed run is compared with."""
        return next(reference for reference in self.references if reference.applies_to(case))

    def preloaded_modules(self, has_function: bool) -> tuple[str, ...]:
        """Return what the fork server imports once for all workers, besides torch."""
        return ()

    def import_variables(self, cases: Sequence[Case]) -> dict[str, str]:
        """Return the variables that the fork server sets before its imports, for these cases."""
        return {}

    def title(self, case_id: str, settings: Mapping[str, object]) -> str:
        """Return what a case is called in messages."""
        return case_id

    def rerun_command(self, result: CaseResult, info: RunInfo) -> str:
        """Return a shell command that checks the case again, or nothing if there is none."""
        return verify_command(info) + shlex.quote(result.case)

    def fails_alike(self, one: CaseResult, other: CaseResult) -> bool:
        """Return whether two cases fail in the same way. Shrinking must preserve this."""
        return one.failure == other.failure

    def shows_same_defect(self, one: CaseResult, other: CaseResult) -> bool:
        """Return whether a case's failures on two versions of graph.py show the same defect."""
        return self.fails_alike(one, other) and one.spoils_like(other)


def workload_named(name: object) -> Workload:
    """Return a workload by name. An unknown name, as from a later release, gives the default."""
    workload: Workload = load_workload(name if name in WORKLOADS else DEFAULT_WORKLOAD)
    return workload


def workload_of(subject: Case | CaseResult) -> Workload:
    """Return the workload of a case or of a result."""
    name = subject.workload if isinstance(subject, Case) else subject.settings.get("workload")
    return workload_named(name)


def all_workloads() -> list[Workload]:
    """Return every workload, the default one first."""
    return list(map(workload_named, WORKLOADS))


def failed(result: CaseResult, failure: Failure) -> CaseResult:
    """Return the result with the failure, and with the status and reason that follow from it."""
    status = _STATUSES.get(type(failure), "error")
    reason = workload_of(result).wording.sentence(failure, result)
    return replace(result, status=status, failure=failure, reason=reason)


def fails_alike(one: CaseResult, other: CaseResult) -> bool:
    """Return whether two results fail in the same way, by the standard of their workload."""
    return workload_of(one).fails_alike(one, other)
