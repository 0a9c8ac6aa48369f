"""The graph sources of a run, and whether each runs as a whole package or as a lone graph.py."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ..core.wording import tree_name
from ..devices import machine
from ..sources.files import GraphSource, installed_file, resolve
from ..sources.imports import te_imports
from ..sources.packages import as_whole_package, compiled_sources, source_files, unused_changes
from ..sources.releases import NEWEST_TESTED
from ..sources.trees import sha256_of


class Sources:
    """Reads each source once. On a GPU, a tree or an environment runs whole if it can."""

    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self._device = folder, device
        self.by_name: dict[str, GraphSource] = {}
        self.misfits: dict[str, str] = {}
        """The trees whose Python fails on the installed extension, each with the error."""
        self._lone: dict[str, GraphSource] = {}
        self._unused: dict[GraphSource, list[str]] = {}
        self._tried: set[str] = set()
        self._fitting_builds: set[str] = set()

    def __getitem__(self, name: str) -> GraphSource:
        if name not in self.by_name:
            source = self._lone[name] = resolve(name, self.folder)
            if source.is_users and self.has_gpu:
                source = as_whole_package(source, self.folder)
            elif source.is_users:
                imports = te_imports(source.content, source_files(name, self.folder))
                broken = frozenset(each.target for each in imports if each.is_missing)
                source = replace(source, broken_imports=broken)
            self.by_name[name] = source
        return self.by_name[name]

    @cached_property
    def has_gpu(self) -> bool:
        """Whether the cases will run on a GPU. This must be known before any TE is imported."""
        return self._device == "cuda" or (self._device == "auto" and bool(machine.visible_gpus()))

    def reject(self, name: str, error: str) -> None:
        """Run only the graph.py of a tree that does not fit the installed extension."""
        self.misfits[name], self.by_name[name] = error, self._lone[name]

    def try_on_extension(
        self, names: Iterable[str], why_unfit: Callable[[str], str | None]
    ) -> None:
        """Reject each new tree whose Python fails on the installed extension.

        A tree with the same C++ and CUDA sources as one that works is not rejected. Any error is
        then a fault of its own Python, which its cases will report.
        """
        errors = {}
        for name in names:
            if name in self._tried or not self[name].is_whole or self[name].runtime.python:
                continue
            self._tried.add(name)
            compiled = compiled_sources(source_files(name, self.folder))
            build = sha256_of(compiled) if compiled else name
            if build not in self._fitting_builds and (error := why_unfit(name)):
                errors[name] = build, error
            else:
                self._fitting_builds.add(build)
        for name, (build, error) in errors.items():
            if build not in self._fitting_builds:
                self.reject(name, error)

    def what_runs(self, name: str) -> str:
        """Return a phrase for the code that runs under this name."""
        shown = tree_name(name)
        if self[name].runtime.python:
            return f"the whole environment {shown}"
        if self[name].is_whole:
            return f"the whole Python package of {shown}, on the installed compiled extension"
        if name == "installed" and self.has_gpu:
            return "the installed Transformer Engine"
        if name == "installed":
            shown = "the installed Transformer Engine" if installed_file() else NEWEST_TESTED
        return f"only the file {shown}" if name.endswith(".py") else f"only the graph.py of {shown}"

    def unused_changes(self, name: str) -> list[str]:
        """Return a source's files that do not run, although they differ from the installed TE's."""
        if (source := self[name]) not in self._unused:
            self._unused[source] = unused_changes(source, self.folder)
        return self._unused[source]

    def how_to_run_all(self, name: str) -> str:
        """Return the advice for a source of which some files do not run."""
        build = (
            f"build {name} into an environment of its own (`pip install --no-build-isolation .`), "
            "and give that environment's folder"
        )
        if name in self.misfits:
            return (
                f"The Python of {name} does not fit the installed compiled extension "
                f"({self.misfits[name]}). Install a build of a nearby commit, or {build}."
            )
        if self[name].is_whole:
            return f"To run its C++ and CUDA, {build}."
        if self.has_gpu:
            return "To run all of it, give a checkout's folder, a commit or an environment."
        return (
            "Without a GPU, only graph.py runs. On a GPU, all Python files run, and C++ and CUDA "
            "run if you give environments in which they are built."
        )
