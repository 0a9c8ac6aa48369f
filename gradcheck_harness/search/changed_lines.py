"""The statements that differ between two versions, and which of them the cases have run."""

from collections.abc import Iterable, Iterator, Mapping, Set
from itertools import zip_longest
from pathlib import PurePosixPath

from ..core.errors import UsageError
from ..core.origin import SourceLine
from ..core.results import CaseResult
from ..core.wording import tree_name
from ..report.changes import ChangedLine
from ..sources.statements import Statement, changed, statements
from ..sources.trees import Files
from .projects import Version


class WatchedStatements:
    """Some statements of one version, of which it remembers those that no case has run yet."""

    def __init__(self, version: Version, by_file: Mapping[str, Iterable[Statement]]) -> None:
        self._version = version
        self._all = {path: own for path, found in by_file.items() if (own := list(found))}
        self._left = dict(self._all)

    def __len__(self) -> int:
        return sum(map(len, self._all.values()))

    def wanted(self) -> dict[str, frozenset[int]]:
        """Return the lines that the next case should watch, by their files' names in a worker."""
        return {
            self._version.locations[path]: frozenset(n for each in left for n in each.witnesses)
            for path, left in self._left.items()
            if left
        }

    def note(self, lines_run: Set[tuple[str, int]]) -> None:
        """Cross off the statements that these lines show to have run."""
        for path, left in self._left.items():
            file = self._version.locations[path]
            self._left[path] = [
                s for s in left if not any((file, n) in lines_run for n in s.witnesses)
            ]

    def unreached(self, is_removed: bool) -> Iterator[ChangedLine]:
        """Yield the first line of each statement that no case has run."""
        for path, left in self._left.items():
            texts = self._texts(path)
            for each in left:
                number = each.lines[0]
                yield ChangedLine(path, number, texts[number - 1], each.raises, is_removed)

    def line_in(self, failure: CaseResult) -> str:
        """Return the first of these statements that a failure's origin or traceback names.

        The result is `PATH:LINE`, or empty. An origin has only the base name of a file, so the
        line's text must agree too.
        """
        lines = failure.explained()[0].lines
        for line in (*lines, *(failure.origin.lines if failure.origin else ())):
            if found := next(self._matching(line), None):
                return found
        frames = (
            (
                failure.traceback.rfind(f'"{self._version.locations[path]}", line {n},'),
                f"{path}:{n}",
            )
            for path, own in self._all.items()
            for each in own
            for n in each.lines
        )
        position, innermost = max(frames, default=(-1, ""))
        return innermost if position >= 0 else ""

    def file_defining(self, class_name: str) -> str:
        """Return a file with some of these statements that defines this class, if there is one."""
        headers = f"class {class_name}(", f"class {class_name}:"
        return next(
            (p for p in self._all if any(t.startswith(headers) for t in self._texts(p))), ""
        )

    def _matching(self, line: SourceLine) -> Iterator[str]:
        file, _, number = line.place.rpartition(":")
        for path, own in self._all.items():
            is_file = PurePosixPath(self._version.locations[path]).name == file and number.isdigit()
            is_changed = is_file and any(int(number) in each.lines for each in own)
            if is_changed and self._texts(path)[int(number) - 1].strip() == line.text.strip():
                yield f"{path}:{number}"

    def _texts(self, path: str) -> list[str]:
        return [line.decode(errors="replace") for line in self._version.running[path].splitlines()]


def changed_statements(base: Version, head: Version) -> tuple[WatchedStatements, WatchedStatements]:
    """Return the running statements that HEAD removes from BASE, and those that it adds."""
    paths = sorted(path for path in {*base.running, *head.running} if path.endswith(".py"))
    edits = {
        path: changed(*(list(_statements(side.name, side.running, path)) for side in (base, head)))
        for path in paths
        if base.running.get(path) != head.running.get(path)
    }
    return (
        WatchedStatements(base, {path: removed for path, (removed, _) in edits.items()}),
        WatchedStatements(
            head, {path: _provable(head, path, added) for path, (_, added) in edits.items()}
        ),
    )


def _provable(version: Version, path: str, added: Iterable[Statement]) -> Iterator[Statement]:
    """Yield the statements, without witnesses for those whose running would prove nothing."""
    unproven = version.unproven_lines.get(path, ())
    return (s._replace(witnesses=range(0)) if s.lines[0] in unproven else s for s in added)


def differs_in_code(base: Version, head: Version, path: str) -> bool:
    """Return whether a changed file differs in more than Python's comments and layout."""
    if not path.endswith(".py"):
        return True
    before, after = (_statements(side.name, side.files, path) for side in (base, head))
    pairs = zip_longest((s.code for s in before), (s.code for s in after))
    return (path in base.files) != (path in head.files) or any(old != new for old, new in pairs)


def _statements(name: str, files: Files, path: str) -> Iterator[Statement]:
    try:
        return statements(files.get(path, b""), path)
    except (SyntaxError, ValueError) as error:
        raise UsageError(
            f"{path} in {tree_name(name)} is not valid Python: {error}. Fix the file."
        ) from None
