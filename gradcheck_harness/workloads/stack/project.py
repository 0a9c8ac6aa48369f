"""Transformer Engine (TE), as `diff` and `bisect` see its versions."""

from collections.abc import Sequence
from pathlib import Path

from ...core.case import Case
from ...process.pool import Pool
from ...search.projects import Project, Version
from ...sources.files import GRAPH_PY, GraphSource, installed_file
from ...sources.imports import te_imports
from ...sources.packages import changed_paths, is_python, package_files, source_files
from ...sources.runtimes import PACKAGE, environment_at
from ...sources.trees import Files


class TransformerEngine(Project):
    """The axis `graph_source` chooses a graph.py or, on a GPU, a whole package."""

    title, axis, marker = "Transformer Engine", "graph_source", GRAPH_PY
    usual_config, further_configs, known_defects_config = "default", ("fp8",), "known-defects"

    def version(self, pool: Pool, case: Case) -> Version:
        name, sources = case.value(self.axis), pool.sources
        source, files = sources[name], package_files(name, sources.folder)
        root, running = source.runtime.root, {GRAPH_PY: source.content}
        if source.runtime.python:
            running = files
        elif sources.has_gpu and (installed := installed_file()):
            root = root or str(installed.parents[2])
            running = _on_installed(source, sources.folder)
        is_installed = name == "installed" or environment_at(sources.folder / name)
        emulated_imports = () if sources.has_gpu else te_imports(source.content, {})
        return Version(
            name,
            files,
            running,
            {path: str(Path(root, path)) for path in running} | {GRAPH_PY: source.origin},
            sources.what_runs(name),
            reference_code=source.package_hash,
            unused=sources.unused_changes(name),
            installation=str(Path(source.origin).resolve().parents[1]) if is_installed else "",
            advice=sources.how_to_run_all(name),
            unproven_lines={GRAPH_PY: {each.line for each in emulated_imports}},
            is_users=source.is_users,
            is_misfit=name in sources.misfits,
        )

    def changed_paths(self, before: Files, after: Files) -> list[str]:
        return changed_paths(before, after)

    def fingerprint(self, pool: Pool, case: Case) -> str:
        return pool.source(case.value(self.axis)).sha256

    def history_paths(self, pool: Pool) -> Sequence[str]:
        whole = f"{PACKAGE}/*.py", f":!{PACKAGE}/jax"
        return whole if pool.sources.has_gpu else [GRAPH_PY]

    def is_tested_by(self, case: Case) -> bool:
        return case.source is not None


def _on_installed(source: GraphSource, folder: Path) -> Files:
    """Return the installed files, with the source's graph.py or all its Python in their place."""
    installed = package_files("installed", folder)
    if not source.is_whole:
        return installed | {GRAPH_PY: source.content}
    copied = source_files(source.runtime.root, folder)  # The user may have edited the tree since.
    built = {path: content for path, content in installed.items() if not is_python(path)}
    return built | {path: content for path, content in copied.items() if is_python(path)}
