"""Transformer Engine (TE), as `diff` and `bisect` see its versions."""

from collections.abc import Sequence
from pathlib import Path

from ...core.case import Case
from ...process.pool import Pool
from ...search.projects import Project, Version
from ...sources.files import GRAPH_PY, GraphSource, installed_file
from ...sources.packages import libraries, source_files
from ...sources.runtimes import PACKAGE
from ...sources.trees import Files


class TransformerEngine(Project):
    """The axis `graph_source` chooses a graph.py or, on a GPU, a whole package."""

    title, axis, marker = "Transformer Engine", "graph_source", GRAPH_PY
    usual_config, further_configs, known_defects_config = "default", ("fp8",), "known-defects"

    def version(self, pool: Pool, case: Case) -> Version:
        name, sources = case.value(self.axis), pool.sources
        source, files = sources[name], _files_of(name, sources.folder)
        root, running = source.runtime.root, Files()
        if source.runtime.python:
            running = files
        elif sources.has_gpu and (installed := installed_file()):
            root = root or str(installed.parents[2])
            running = _on_installed(source, files, _files_of("installed", sources.folder))
        locations = {path: str(Path(root, path)) for path in running}
        return Version(
            name,
            files,
            running | {GRAPH_PY: source.content},
            locations | {GRAPH_PY: source.origin},
            sources.what_runs(name),
            reference_code=source.package_hash,
            advice=sources.how_to_run_all(name),
            is_release=source.is_release or name == "installed",
            is_misfit=name in sources.misfits,
        )

    def fingerprint(self, pool: Pool, case: Case) -> str:
        return pool.source(case.value(self.axis)).sha256

    def history_paths(self, pool: Pool) -> Sequence[str]:
        whole = f"{PACKAGE}/*.py", f":!{PACKAGE}/jax"
        return whole if pool.sources.has_gpu else [GRAPH_PY]

    def is_tested_by(self, case: Case) -> bool:
        return case.source is not None


def _files_of(name: str, folder: Path) -> Files:
    return source_files(name, folder) | libraries(name, folder)


def _on_installed(source: GraphSource, own: Files, installed: Files) -> Files:
    """Return the installed files, with the source's Python in place of theirs if it runs whole."""
    if not source.is_whole:
        return installed
    compiled = {path: content for path, content in installed.items() if not path.endswith(".py")}
    return compiled | {path: content for path, content in own.items() if path.endswith(".py")}
