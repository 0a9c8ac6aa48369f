"""The projects whose versions `diff` and `bisect` compare. Each workload defines its own."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ..core.case import Case, flag_name
from ..core.catalog import all_axes
from ..core.config import load_plan, shipped_config
from ..core.errors import UsageError
from ..core.workload import all_workloads
from ..process.pool import Pool
from ..sources.trees import Files, holds


class Version(NamedTuple):
    """One side of a comparison: the code that it has, and the code that really runs for it."""

    name: str
    files: Files
    """Its source files. For a compiled library, a hash stands in place of the content."""
    running: Files
    """The files that run in their place, such as the installed TE's around a lone graph.py."""
    locations: Mapping[str, str]
    """For each running file, the file name that its code has in the workers."""
    what_runs: str
    """A phrase such as "the whole environment venv"."""
    reference_code: str
    """Identifies the code of the runs without graphs."""
    unused: Sequence[str] = ()
    """Its files that do not run, and that differ from the installed ones which run instead."""
    installation: str = ""
    """The folder from which it is imported, if it is an installed package and not a copy."""
    advice: str = ""
    """How to run those of its files that do not run."""
    unproven_lines: Mapping[str, Set[int]] = {}
    """For each running file, the lines that can run here although they would fail in real use."""
    is_users: bool = True
    """Whether it is the user's own code, and not a release or the installed package."""
    is_misfit: bool = False
    """Whether its Python was meant to run, and does not fit the installed compiled extension."""


class Project(ABC):
    """A library under test, and the axis that chooses its version."""

    title: ClassVar[str]
    axis: ClassVar[str]
    marker: ClassVar[str]
    """A file by which a tree of this project is recognised."""
    usual_config: ClassVar[str]
    """The shipped config that `diff` runs unless it is given other cases."""
    further_configs: ClassVar[Sequence[str]] = ()
    """The shipped configs that it adds to that one, as far as the machine can run their cases."""
    known_defects_config: ClassVar[str]
    needs_gpu: ClassVar[bool] = False
    """Whether its shipped cases run only on a GPU."""

    @abstractmethod
    def version(self, pool: Pool, case: Case) -> Version:
        """Return the version of a case that the pool has prepared."""

    def changed_paths(self, before: Files, after: Files) -> list[str]:
        """Return the paths of the files that differ between two versions."""
        return sorted(path for path in {*before, *after} if before.get(path) != after.get(path))

    @abstractmethod
    def fingerprint(self, pool: Pool, case: Case) -> str:
        """Return a hash of the code of a case's version. Raise `UsageError` if it is unreadable."""

    @abstractmethod
    def history_paths(self, pool: Pool) -> Sequence[str]:
        """Return git's patterns for the files whose changes the cases can see on this machine."""

    @abstractmethod
    def is_tested_by(self, case: Case) -> bool:
        """Return whether a case runs the version that it has on this project's axis."""

    def read_name(self, text: str) -> str:
        """Return the value on this project's axis that the user's text stands for."""
        [name, *more] = all_axes()[self.axis].kind.read_all(text, Path.cwd())
        if more:
            raise UsageError(f"{text!r} names several sources. Give one BASE and one HEAD.")
        return str(name)

    def on(self, case: Case, name: str | None) -> Case:
        """Return the case on another version, or with the axis at its default for None."""
        change: dict[str, Any] = {
            self.axis: all_axes()[self.axis].default if name is None else name
        }
        return replace(case, **change)

    def plan(self, config: Path | None, axes: dict[str, list[Any]], name: str) -> list[Case]:
        """Return those cases of a config, or of axis flags alone, that test this version."""
        if self.axis in axes:
            raise UsageError(f"BASE and HEAD are the versions. Remove {flag_name(self.axis)}.")
        implies_workload = {self.axis: [name]} if all_axes()[self.axis].ownership else {}
        cases = (item.case for item in load_plan(config, axes | implies_workload))
        on_version = (self.on(case, name) for case in cases if self.axis in case.axes())
        return list(filter(self.is_tested_by, on_version))

    def known_defect_cases(self, name: str) -> list[Case]:
        """Return the cases that show whether this version has the project's known defects."""
        return self.plan(shipped_config(self.known_defects_config), {}, name)


def all_projects() -> list[Project]:
    """Return the projects of all workloads. The first is the default."""
    return [pkgutil.resolve_name(w.project)() for w in all_workloads() if w.project]


def project_of(tree: str) -> Project | None:
    """Return the project of a folder or a commit, or None for any other name."""
    return next((p for p in all_projects() if holds(tree, Path(), p.marker)), None)
