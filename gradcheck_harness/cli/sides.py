"""Turns the BASE and HEAD that the user gave `gradcheck diff` into the names of two versions."""

from pathlib import Path
from typing import NamedTuple

from ..core.errors import UsageError
from ..core.values import named_source
from ..search.projects import all_projects
from ..sources.trees import commit_hash, commit_named, fork_point, is_branch


class Sides(NamedTuple):
    """The two versions. A commit is `CHECKOUT@HASH`, which cannot move during the run."""

    base: str
    head: str
    remarks: list[str]
    """Sentences that say which commits the user's revisions stand for."""


class _Commit(NamedTuple):
    checkout: Path
    revision: str
    hash: str

    @property
    def name(self) -> str:
        return f"{self.checkout}@{self.hash}"


def read_sides(base: str, head: str, checkout: Path | None) -> Sides:
    """Return the versions to compare.

    If BASE is a branch that has moved on since HEAD left it, the comparison starts where HEAD left
    it, as a pull request does. Otherwise HEAD would be blamed for lacking the branch's later fixes.
    """
    if checkout and not checkout.is_dir():
        raise UsageError(f"--checkout {checkout} is not a folder. Give the root of a git checkout.")
    before, after = _commit("BASE", base, checkout), _commit("HEAD", head, checkout)
    remarks = {
        label: f"{label} is {commit.revision}, which is the commit {commit.hash}."
        for label, commit in (("BASE", before), ("HEAD", after))
        if commit and commit.revision != commit.hash
    }
    if before and (fork := _fork_point(before, after, head)):
        remarks["BASE"] = (
            f"BASE is the commit {fork}, where HEAD left the branch {before.revision}. To compare "
            f"with the newest commit of that branch instead, give {before.hash} as BASE."
        )
        before = before._replace(hash=fork)
    return Sides(
        before.name if before else base, after.name if after else head, [*remarks.values()]
    )


def _fork_point(base: _Commit, head: _Commit | None, head_text: str) -> str | None:
    """Return the commit at which HEAD left the branch BASE, if each has changes of its own.

    The working files of a checkout count as changes, on top of the commit that is checked out.
    """
    folder = head.checkout if head else Path(head_text).expanduser()
    if folder.resolve() != base.checkout.resolve() or not is_branch(folder, base.revision):
        return None
    fork = fork_point(folder, base.hash, head.hash if head else "HEAD")
    return None if fork in (base.hash, head.hash if head else None) else fork


def _commit(label: str, name: str, checkout: Path | None) -> _Commit | None:
    """Return the commit that BASE or HEAD names, or None if it names a path or a release.

    In the root of a checkout, a name that is no path is tried as a revision before it is tried as
    a release, since a tag such as v2.14 is both.
    """
    if not name.strip():
        raise UsageError(f"{label} is empty. If it comes from a variable, set that variable.")
    commit = (checkout, name) if checkout else commit_named(name, Path())
    if not commit and not Path(name).exists() and Path(".git").exists():
        is_revision = commit_hash(Path(), name) if named_source(name) else True
        commit = (Path(), name) if is_revision and _is_root_of_a_project() else None
    if not commit:
        if Path(name).expanduser().exists() or named_source(name) or "," in name:
            return None
        raise UsageError(
            f"there is no file or folder {name}, and that is no release of TE either. For a "
            "revision, pass --checkout, or run the command in the root of the checkout."
        )
    folder, revision = commit
    if found := commit_hash(folder, revision):
        return _Commit(folder, revision, found)
    advice = (
        "With --checkout, both sides are revisions. To compare a commit with a folder, leave out "
        "--checkout and write the commit as CHECKOUT@REVISION."
        if checkout and Path(name).exists()
        else "Check its spelling, or fetch it. A branch that is only on the remote needs the "
        "remote's name, as in origin/main."
    )
    raise UsageError(f"the checkout {folder.resolve()} has no revision {revision!r}. {advice}")


def _is_root_of_a_project() -> bool:
    return any(Path(project.marker.partition("/")[0]).is_dir() for project in all_projects())
