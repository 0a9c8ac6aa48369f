"""Reads a project's files from a folder, a wheel or a commit, and writes snapshots of them.

A tree is named by its path, or as `CHECKOUT@REVISION`. No function here changes the user's files.
"""

import atexit
import hashlib
import io
import os
import posixpath
import subprocess
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath
from shutil import rmtree

from ..core.errors import UsageError

Files = dict[str, bytes]
"""The contents of files, by their paths from the root of a tree."""
_DOCUMENTS = (".md", ".rst", ".png", ".svg")
_GIT_SYMLINK, _GIT_SUBMODULE = b"120000", b"160000"


def git(checkout: Path, *arguments: str, given: bytes = b"") -> bytes:
    """Run git in a checkout, with `given` as its input. Return its output or raise `UsageError`."""
    command = ["git", "-C", str(checkout), *arguments]
    try:
        done = subprocess.run(command, input=given, capture_output=True, check=False)
    except OSError:
        raise UsageError("reading a checkout's history needs git. Install git.") from None
    if done.returncode:
        detail = done.stderr.decode(errors="replace").strip().partition("\n")[0]
        raise UsageError(f"git {arguments[0]} failed in {checkout}: {detail}")
    return done.stdout


def commit_named(name: str, folder: Path) -> tuple[Path, str] | None:
    """Return the checkout and the revision if `name` is `CHECKOUT@REVISION`, and not a path.

    Either part may hold an @ of its own, as `jobs@2/te@HEAD@{1}` does.
    """
    if (folder / name).exists():
        return None
    splits = (index for index in reversed(range(1, len(name))) if name[index] == "@")
    index = next((index for index in splits if (folder / name[:index]).is_dir()), None)
    return None if index is None else (folder / name[:index], name[index + 1 :])


def commit_hash(checkout: Path, revision: str) -> str | None:
    """Return the short hash of a revision, or None if the checkout has no such commit."""
    git(checkout, "rev-parse", "--git-dir")  # Raises if the folder is not a checkout at all.
    with suppress(UsageError):
        options = "--verify", "--short=10", "--end-of-options"
        return git(checkout, "rev-parse", *options, f"{revision}^{{commit}}").decode().strip()
    return None


def is_branch(checkout: Path, revision: str) -> bool:
    """Return whether a revision of the checkout is a local or a remote branch."""
    options = "--verify", "--symbolic-full-name", "--end-of-options"
    reference = git(checkout, "rev-parse", *options, revision)
    return reference.startswith((b"refs/heads/", b"refs/remotes/"))


def is_shallow(checkout: Path) -> bool:
    """Return whether the checkout lacks the older part of its history."""
    return git(checkout, "rev-parse", "--is-shallow-repository").startswith(b"true")


def fork_point(checkout: Path, first: str, second: str) -> str | None:
    """Return the short hash of two commits' merge base, or None if the history shows none."""
    with suppress(UsageError):
        return commit_hash(checkout, git(checkout, "merge-base", first, second).decode().strip())
    return None


def holds(name: str, folder: Path, file: str) -> bool:
    """Return whether `name` is a folder or a commit that has this file."""
    if commit := commit_named(name, folder):
        return bool(_listing(*commit, file))
    return (folder / name / file).is_file()


def committed_file(checkout: Path, revision: str, path: str) -> bytes | None:
    """Return the content of one file of a commit, or None if the commit lacks it."""
    blobs = [blob for _, blob in _listing(checkout, revision, path).values()]
    return next(_contents(checkout, blobs), None)


def read_tree(name: str, folder: Path, parts: Sequence[str], left_out: Sequence[str] = ()) -> Files:
    """Return some of the files of a folder, a wheel or a commit.

    `parts` are patterns for the files and folders at the top of the tree, such as `*.py`.
    `left_out` are patterns for whole paths. Documents and pictures are always left out.
    """

    def is_wanted(path: str) -> bool:
        steps = PurePosixPath(path).parts
        return (
            any(fnmatchcase(steps[0], part) for part in parts)
            and not any(fnmatchcase(path, pattern) for pattern in left_out)
            and not path.endswith(_DOCUMENTS)
            and not {"__pycache__", ".."} & {*steps}
        )

    root = folder / name
    try:
        if commit := commit_named(name, folder):
            return _read_commit(*commit, is_wanted)
        if root.is_file():
            with zipfile.ZipFile(root) as wheel:
                members = (member for member in wheel.namelist() if not member.endswith("/"))
                return {path: wheel.read(path) for path in members if is_wanted(path)}
        tops = [top for part in parts for top in root.glob(part)]
        found = (file for top in tops for file in (top, *top.rglob("*")) if file.is_file())
        files = {file.relative_to(root).as_posix(): file for file in found}
        return {path: file.read_bytes() for path, file in files.items() if is_wanted(path)}
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error}") from None


def _read_commit(checkout: Path, revision: str, is_wanted: Callable[[str], bool]) -> Files:
    """Read a link as the file that it leads to, as in a folder, and a submodule as its commit."""
    listing = _listing(checkout, revision)
    wanted = {path: entry for path, entry in listing.items() if is_wanted(path)}
    blobs = {path: blob for path, (mode, blob) in wanted.items() if mode != _GIT_SUBMODULE}
    files = dict(zip(blobs, _contents(checkout, list(blobs.values())), strict=True))
    for path, (mode, name) in wanted.items():
        if mode == _GIT_SUBMODULE:
            files[path] = name
        elif mode == _GIT_SYMLINK:
            target = posixpath.join(posixpath.dirname(path), os.fsdecode(files.pop(path)))
            if entry := listing.get(posixpath.normpath(target)):
                [files[path]] = _contents(checkout, [entry[1]])
    return files


def _listing(checkout: Path, revision: str, *paths: str) -> dict[str, tuple[bytes, bytes]]:
    """Return the mode and the object name of each file of a commit, or of these paths."""
    text = git(checkout, "ls-tree", "-rz", "--end-of-options", revision, *paths)
    entries = (entry.partition(b"\t") for entry in text.split(b"\0")[:-1])
    return {os.fsdecode(path): (about[:6], about.split()[2]) for about, _, path in entries}


def _contents(checkout: Path, blobs: Sequence[bytes]) -> Iterator[bytes]:
    stream = io.BytesIO(git(checkout, "cat-file", "--batch", given=b"\n".join(blobs)))
    for blob in blobs:
        size = stream.readline().split()[-1]
        if not size.isdigit():
            raise UsageError(f"{checkout} lacks the object {blob.decode()}. Run `git fetch` there.")
        yield stream.read(int(size) + 1)[:-1]


def sha256_of(files: Mapping[str, bytes]) -> str:
    """Return one SHA-256 hash of the files' paths and contents, in hexadecimal."""
    hashes = sorted((path, hashlib.sha256(content).digest()) for path, content in files.items())
    return hashlib.sha256(repr(hashes).encode()).hexdigest()


def snapshot(files: Files, links: Mapping[str, Path]) -> Path:
    """Return a folder with these files and symbolic links, which lasts as long as this process.

    Code runs from such a folder, so that an edit during a run cannot mix two versions, and so that
    nothing is built in the user's tree.
    """
    root = _scratch() / sha256_of(files | {path: bytes(to) for path, to in links.items()})[:16]
    if not root.exists():
        staging = Path(tempfile.mkdtemp(dir=_scratch()))
        for path in {**links, **files}:
            (staging / path).parent.mkdir(parents=True, exist_ok=True)
            if path in files:
                (staging / path).write_bytes(files[path])
            else:
                (staging / path).symlink_to(links[path])
        staging.rename(root)
    return root


@cache
def _scratch() -> Path:
    folder = Path(tempfile.mkdtemp(prefix="gradcheck-sources-"))
    atexit.register(rmtree, folder, ignore_errors=True)
    return folder
