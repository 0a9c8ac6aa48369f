"""The hooks through which a workload takes part in shrinking and writes its bug reports."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ..core.case import Case, flag_name
from ..core.catalog import all_axes
from ..core.errors import UsageError
from ..core.results import CaseResult, RunInfo
from ..core.workload import workload_of
from ..process.confirm import Outcome
from ..process.pool import Pool
from ..report.markdown import answer_blocks
from ..report.text import bullets, fenced
from ..sources.files import SWAPPED_FILE, GraphSource

Setting = tuple[str, Any]


class BugReport(NamedTuple):
    """The files and advice that come out of shrinking a failure."""

    files: dict[str, bytes]
    remark: str = ""
    """What the user should know before filing it."""
    ways_out: Sequence[str] = ()
    """Changes that make the original case pass, other than changes of a single axis."""


class Investigation:
    """A workload's part in `gradcheck shrink`. By default it reduces nothing and writes no file."""

    file_names: ClassVar[Sequence[str]] = ()
    """The names of the files that `report` may return."""

    def reduce(self, pool: Pool, case: Case, result: CaseResult) -> Case:
        """Return a case that fails in the same way, and is simpler in a way that no axis covers."""
        return case

    def report(
        self,
        pool: Pool,
        info: RunInfo,
        original: Any,
        smallest: Outcome,
        workarounds: tuple[Sequence[Setting], Sequence[Setting]],
    ) -> BugReport:
        """Return the bug report for the smallest case.

        `workarounds` has the settings that make the original case pass, and then those that make
        the smallest case pass.
        """
        return BugReport({})


def investigation_of(case: Case) -> Investigation:
    """Return the investigation of a case's workload, or raise `UsageError` if it has none."""
    if not workload_of(case).investigation:
        raise UsageError(f"a {case.workload} has no axes to search. Check it as it is.")
    found: Investigation = pkgutil.resolve_name(workload_of(case).investigation)()
    return found


def as_flag(setting: Setting) -> str:
    """Return a setting as a user would type it."""
    name, value = setting
    return f"{flag_name(name)} {all_axes()[name].kind.write(value)}"


def as_files(texts: Mapping[str, str | None], source: GraphSource | None) -> dict[str, bytes]:
    """Encode the texts that are not empty, and add the graph.py unless it is the installed one."""
    written = {name: text.encode(errors="backslashreplace") for name, text in texts.items() if text}
    return written | ({SWAPPED_FILE: source.content} if source and source.is_swapped else {})


def symptom_blocks(failure: CaseResult) -> list[str]:
    """Return the Markdown that describes a failure."""
    return [*answer_blocks(failure), *([fenced(failure.traceback)] if failure.traceback else [])]


def environment_blocks(info: RunInfo, source: GraphSource | None) -> list[str]:
    """Return the Markdown that lists the versions and variables of a run."""
    facts = [info.engine_note, *(f"{name} {version}" for name, version in info.versions.items())]
    facts += [f"graph source: {source.name}, SHA-256 {source.sha256}"] if source else []
    facts += [f"{name}={value}" for name, value in info.environment.items()]
    return ["## Environment", bullets(facts)]
