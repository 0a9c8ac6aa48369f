"""The interface between a workload and the parts that plan, launch and report its cases."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from .axis import axis_in
from .case import Case, Change, Misfit
from .catalog import DEFAULT_WORKLOAD, WORKLOADS, all_axes, load_workload
from .failure import Failure, NoGradient, Unstable, WrongNumbers
from .reference import Reference, Run
from .results import CaseResult, RunInfo, Status
from .wording import Wording, verify_command

_STATUSES: dict[type[Failure], Status] = {
    WrongNumbers: "fail",
    NoGradient: "fail",
    Unstable: "unstable",
}


class KnownDefect(NamedTuple):
    """A documented defect. A failure is attributed to it only if all its controls pass."""

    name: str
    summary: str
    workaround: str
    fails_as: type[Failure] | tuple[type[Failure], ...]
    could_be: Callable[[Any, Any], object]
    """Tells whether a case's settings and its failure fit the defect."""
    controls: Sequence[Change | Callable[[Any], Change]]
    """With each of these changes, the case must pass."""
    fixed_in: str = ""
    """The release of TE that fixes it, on which the case must pass too."""
    seen_in: str = ""
    """A release with the defect, if the newest has none. A user's graph.py must fail like it."""

    @property
    def sentence(self) -> str:
        """What is added to the reason of a case with this defect."""
        fix = f"TE {self.fixed_in} fixes it" if self.fixed_in else "No tested release fixes it"
        what = f"This is the known defect {self.name}: {self.summary}."
        return f"{what} Workaround: {self.workaround}. {fix}."


class TreeCopy(NamedTuple):
    """A temporary copy of the code in a folder or a commit, from which that code runs."""

    root: Path
    files: dict[str, bytes]
    """The contents of the files, by their paths from `root`."""


class Workload:
    """A kind of training that can be checked. Each has a folder, and a line in `catalog`."""

    case_type: ClassVar[type[Case]]
    trainer: ClassVar[str]
    """The workload's `judge.trainer.Trainer`, as `module:class`. Only workers import it."""
    investigation: ClassVar[str] = "gradcheck_harness.search.investigation:Investigation"
    """The class that shrinks failing cases and writes them up, as `module:class`, if any."""
    project: ClassVar[str] = ""
    """The `search.projects.Project` that its cases test, as `module:class`, if any."""
    commands: ClassVar[Sequence[str]] = ()
    """Its own subcommands of `gradcheck`, each as `module:function`."""
    references: ClassVar[Sequence[Reference]] = (Reference(),)
    """A case is compared with the first of these that applies to it."""
    other_runs: ClassVar[Sequence[Run]] = ()
    """The runs that it makes besides the graphed one and those of its references."""
    wording: ClassVar[Wording] = Wording()
    known_defects: ClassVar[Sequence[KnownDefect]] = ()
    trains_in_worker: ClassVar[bool] = True
    """False if each run is a set of new processes, which the trainer starts and times itself."""
    default_jobs: ClassVar[int | None] = None
    """How many cases run at once unless the user says. None means as many as the machine allows."""

    def reference(self, case: Case) -> Reference:
        """Return what the case's graphed run is compared with."""
        return next(reference for reference in self.references if reference.applies_to(case))

    def preloaded_modules(self, has_function: bool) -> tuple[str, ...]:
        """Return what the fork server imports once for all workers, besides torch."""
        return ()

    def import_variables(self, cases: Sequence[Case]) -> dict[str, str]:
        """Return the variables that the fork server sets before its imports, for these cases."""
        return {}

    def snapshot(self, tree: str, folder: Path) -> TreeCopy:
        """Copy the code of a case's `tree`, whose path is relative to `folder`."""
        raise NotImplementedError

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
        return self.fails_alike(one, other) and one.first_wrong == other.first_wrong

    def layout_controls(self, case: Case, *results: CaseResult) -> Sequence[Change]:
        """Return the case's controls, if the layout of memory decides how it fails in all results.

        Two such failures cannot be compared tensor by tensor. Each control is a change that avoids
        the defect, so a control fails only if something else is wrong.
        """
        return ()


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


def make_case(values: Mapping[str, Any]) -> Case:
    """Return the canonical case for parsed values. Missing axes are defaulted or inferred."""
    given = _with_parts_joined(values)
    owned = [
        (workload, name, declared.ownership)
        for workload in WORKLOADS
        for name, declared in workload_named(workload).case_type.axes().items()
        if declared.ownership
    ]
    implied = (workload for workload, name, _ in owned if given.get(name))
    chosen = given.setdefault("workload", next(implied, DEFAULT_WORKLOAD))
    for workload, name, ownership in owned:
        if ownership == "required" and (workload == chosen) != bool(given.get(name)):
            raise Misfit(f"the {workload} workload needs a `{name}`, and no other takes one.")
    case_type = workload_named(chosen).case_type
    return case_type.from_values({k: v for k, v in given.items() if k in case_type.axes()})


def _with_parts_joined(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values with keys such as `NAME.a` and `NAME.b` joined into one for `NAME`."""
    given = {name: value for name, value in values.items() if "." not in name}
    for name in {axis_in(key) for key in values.keys() - given}:
        parts = (value for key, value in values.items() if axis_in(key) == name)
        given[name] = all_axes()[name].kind.read(" ".join(parts), Path())
    return given


def failed(result: CaseResult, failure: Failure) -> CaseResult:
    """Return the result with the failure, and with the status and reason that follow from it."""
    status = _STATUSES.get(type(failure), "error")
    found = workload_of(result).wording.explanation(failure, result)
    return replace(
        result, status=status, failure=failure, explanation=found, reason=found.paragraph
    )


def fails_alike(one: CaseResult, other: CaseResult) -> bool:
    """Return whether two results fail in the same way, by the standard of their workload."""
    return workload_of(one).fails_alike(one, other)
