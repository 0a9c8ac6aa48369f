"""Turns the BASE and HEAD that the user gave `gradcheck diff` into the names of two versions."""

from pathlib import Path
from typing import NamedTuple

from ..core.errors import UsageError
from ..core.values import named_source
from ..search.projects import all_projects
from ..sources.trees import commit_hash, commit_named, fork_point, is_branch, is_shallow


class ChosenSides(NamedTuple):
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


def read_sides(base: str, head: str, checkout: Path | None) -> ChosenSides:
    """Return the versions to compare."""
    if checkout and not checkout.is_dir():
        raise UsageError(f"--checkout {checkout} is not a folder. Give the root of a git checkout.")
    before, after = _commit("BASE", base, checkout), _commit("HEAD", head, checkout)
    remarks = [
        f"The revision {commit.revision} is the commit {commit.hash}."
        for commit in (before, after)
        if commit and commit.revision != commit.hash
    ]
    tip = after.hash if after else _checked_out(Path(head).expanduser())
    if before and tip and is_branch(before.checkout, before.revision):
        start, remark = _start_on_branch(before, tip, has_working_files=not after)
        before = before._replace(hash=start)
        remarks += filter(None, [remark])
    return ChosenSides(before.name if before else base, after.name if after else head, remarks)


def _checked_out(folder: Path) -> str | None:
    """Return the commit under a folder's working files, if the folder is the root of a checkout."""
    return commit_hash(folder, "HEAD") if (folder / ".git").exists() else None


def _start_on_branch(branch: _Commit, tip: str, has_working_files: bool) -> tuple[str, str]:
    """Return the commit of a branch to compare the commit `tip` with, and any remark on the choice.

    As for a pull request, that is where the two have forked. Otherwise a change would be blamed for
    lacking the branch's later fixes.
    """
    name, fork = branch.revision, fork_point(branch.checkout, branch.hash, tip)
    if not fork and is_shallow(branch.checkout):
        raise UsageError(
            f"the clone {branch.checkout.resolve()} is too shallow to show where HEAD forked from "
            f"{name}. Run `git fetch --unshallow` there. To compare with the newest commit of "
            f"{name} instead, give {branch.hash} as BASE."
        )
    if not fork:
        return branch.hash, (
            f"The checkout of {name} does not show where HEAD forked from it, so any later changes "
            f"on {name} count as undone by HEAD."
        )
    if fork == branch.hash:
        return fork, ""
    if fork == tip and not has_working_files:
        return branch.hash, (
            f"HEAD is already part of {name}, so this compares a newer commit with an older one."
        )
    return fork, (
        f"BASE is the commit {fork}, where HEAD forked from {name}. To compare with the newest "
        f"commit of {name} instead, give {branch.hash} as BASE."
    )


def _commit(label: str, name: str, checkout: Path | None) -> _Commit | None:
    """Return the commit that BASE or HEAD names, or None if it names a path or a release.

    In the root of a checkout, a name that is no path is tried as a revision before it is tried as
    a release, since a tag such as v2.14 is both.
    """
    if not name.strip():
        raise UsageError(f"{label} is empty. If it comes from a variable, set that variable.")
    commit = (checkout, name) if checkout else commit_named(name, Path())
    if not commit and Path(".git").exists() and _is_root_of_a_project():
        is_path, is_revision = Path(name).exists(), commit_hash(Path(), name)
        if is_path and is_revision:
            raise UsageError(
                f"{name} is both a path and a revision. Write ./{name} for the path, or .@{name} "
                "for the revision."
            )
        commit = (Path(), name) if is_revision or not (is_path or named_source(name)) else None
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
        else "The clone is shallow, so fetch that revision, or run `git fetch --unshallow`."
        if is_shallow(folder)
        else "Check its spelling, or fetch it. A branch that is only on the remote needs the "
        "remote's name, as in origin/main."
    )
    raise UsageError(f"the checkout {folder.resolve()} has no revision {revision!r}. {advice}")


def _is_root_of_a_project() -> bool:
    return any(Path(project.marker.partition("/")[0]).is_dir() for project in all_projects())
