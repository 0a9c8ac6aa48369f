"""A private view of the file system, in which every write goes to a layer that is thrown away.

Each folder that has no mount point below it gets an overlay mount, since the kernel does not let an
ordinary user mount an overlay over other mounts. Everything else becomes read-only, so a folder
that cannot have an overlay is still safe.
"""

import os
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from . import NAMESPACE_FILE, Writes, call, is_special, is_within, mount_namespace

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_REMOUNT, _MS_BIND, _MS_REC, _MS_PRIVATE = 0x1, 0x20, 0x1000, 0x4000, 0x40000
_FLAGS_TO_KEEP = os.ST_NOSUID | os.ST_NODEV | os.ST_NOEXEC  # `mount` numbers these alike.
_SHARED_MEMORY = Path("/dev/shm")
_MOST_OVERLAYS = 256


def layer_folders(folder: Path) -> tuple[Path, Path]:
    """Return the two folders for a run's layers: one on disk, and one in memory.

    The layer over /dev/shm must be in memory, so that CUDA can pin it.
    """
    return folder / "layers", _SHARED_MEMORY / folder.name


def enter(folder: Path, shared: Sequence[str]) -> None:
    """Give this process and its descendants the private view. `shared` folders stay real."""
    working = Path.cwd()
    needed = [working, Path(tempfile.gettempdir()).resolve(), _SHARED_MEMORY]
    needed = [path for path in needed if os.access(path, os.W_OK)]
    sees_all_users = _unshare()
    call("mount", None, "/", None, _MS_REC | _MS_PRIVATE, None)
    (folder / NAMESPACE_FILE).write_text(mount_namespace())
    mount_points = _mount_points()
    trees = [*_trees_without_mounts(Path("/"), mount_points), _SHARED_MEMORY]
    trees.sort(key=lambda tree: not any(path.is_relative_to(tree) for path in needed))
    # An overlay hides the paths below it, so all that is needed later is opened first.
    with ExitStack() as handles:
        real = {}
        for path in (*shared, *_sockets()):
            with suppress(OSError):
                real[path] = _handle(path, handles)
        options = {}
        for number, tree in enumerate(trees[:_MOST_OVERLAYS]):
            with suppress(OSError):
                layer = layer_folders(folder)[tree == _SHARED_MEMORY] / str(number)
                _prepare_layer(layer, tree, [] if sees_all_users else needed)
                options[str(tree)] = _options(layer, tree, handles)
        covered = {tree for tree, text in options.items() if _mount_overlay(tree, text)}
        for path, handle in real.items():
            with suppress(FileNotFoundError):  # A socket may have been closed since.
                call("mount", handle, path, None, _MS_BIND | _MS_REC, None)
    for point in mount_points - covered:
        if not is_special(point) and not any(is_within(point, path) for path in real):
            _make_read_only(point)
    os.chdir(working)
    for needed_path in needed:
        if not os.access(needed_path, os.W_OK):
            raise OSError(f"no overlay can be mounted over {needed_path}")


def writes(folder: Path) -> Writes:
    """Return what the layers of a finished run hold."""
    found: Writes = {}
    for layers in layer_folders(folder):
        for layer in layers.glob("*"):
            with suppress(OSError):
                _read_layer(layer / "upper", (layer / "tree").readlink(), found)
    return found


def _unshare() -> bool:
    """Enter a new mount namespace. Return whether the files of all users keep their owners."""
    with suppress(PermissionError):
        call("unshare", _CLONE_NEWNS)
        return True
    # Only a process that stays outside a new user namespace may map other users into it.
    process, (reader, writer) = os.getpid(), os.pipe()
    if not (helper := os.fork()):
        try:
            os.close(writer)
            if os.read(reader, 1):
                _map_users(Path(f"/proc/{process}"))
        finally:
            os._exit(0)
    is_root = os.geteuid() == 0
    try:
        call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
        os.write(writer, b".")
    finally:
        os.close(reader)
        os.close(writer)
        os.waitpid(helper, 0)
    return is_root


def _map_users(process: Path) -> None:
    """Map ids to themselves in a user namespace: all ids for root, otherwise the user's own."""
    if os.geteuid():
        (process / "setgroups").write_text("deny")
    for name, own in ("uid_map", os.geteuid()), ("gid_map", os.getegid()):
        ranges = [line.split() for line in Path("/proc/self", name).read_text().splitlines()]
        every = "".join(f"{first} {first} {count}\n" for first, _, count in ranges)
        (process / name).write_text(f"{own} {own} 1" if os.geteuid() else every)


def _mount_points() -> set[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    octal = re.compile(rb"\\([0-7]{3})")
    return {
        os.fsdecode(octal.sub(lambda match: bytes([int(match[1], 8)]), line.split()[4]))
        for line in lines
    }


def _trees_without_mounts(folder: Path, mount_points: set[str]) -> Iterator[Path]:
    """Yield the largest writable folders that have no mount point below them."""
    if is_special(str(folder)):
        return
    with suppress(OSError):
        below = (point for point in mount_points - {str(folder)} if is_within(point, str(folder)))
        if not any(below):
            if not os.statvfs(folder).f_flag & os.ST_RDONLY:
                yield folder
            return
        for entry in list(os.scandir(folder)):
            if entry.is_dir(follow_symlinks=False):
                yield from _trees_without_mounts(Path(entry.path), mount_points)


def _sockets() -> list[str]:
    """Return the sockets of daemons, such as Slurm's, which an overlay would make unreachable."""
    with suppress(OSError):
        lines = os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines()
        paths = {Path(fields[7]) for line in lines if (fields := line.split(maxsplit=7))[7:]}
        return [str(path) for path in paths if path.is_absolute() and _is_socket(path)]
    return []


def _is_socket(path: Path) -> bool:
    with suppress(OSError):
        return stat.S_ISSOCK(path.lstat().st_mode)
    return False


def _handle(path: str | Path, handles: ExitStack) -> str:
    """Return a path that leads to the same place, whatever is mounted over it later."""
    handles.callback(os.close, descriptor := os.open(path, os.O_PATH))
    return f"/proc/self/fd/{descriptor}"


def _prepare_layer(layer: Path, tree: Path, ways: Iterable[Path]) -> None:
    """Create an overlay's folders, and in its upper layer each of the folders in `ways`.

    The kernel would create those on the first write, but not below a folder that another user owns.
    """
    layer.parent.mkdir(mode=0o700, exist_ok=True)
    (layer / "work").mkdir(parents=True)
    (layer / "tree").symlink_to(tree)
    (upper := layer / "upper").mkdir()
    about = tree.stat()
    upper.chmod(stat.S_IMODE(about.st_mode) | stat.S_IRWXU)
    with suppress(OSError):
        os.chown(upper, about.st_uid, about.st_gid)
    for way in ways:
        if way.is_relative_to(tree):
            (upper / way.relative_to(tree)).mkdir(parents=True, exist_ok=True)


def _options(layer: Path, tree: Path, handles: ExitStack) -> str:
    folders = {"lowerdir": tree, "upperdir": layer / "upper", "workdir": layer / "work"}
    # With the first two, a folder or a large file is renamed without a copy. They need root.
    features = "redirect_dir=on,metacopy=on" if _may_trust(layer) else "userxattr"
    named = (f"{name}={_handle(path, handles)}" for name, path in folders.items())
    return ",".join([*named, features, "volatile"])


def _may_trust(layer: Path) -> bool:
    """Return whether this process may set the attributes that a privileged overlay keeps."""
    with suppress(OSError):
        os.setxattr(layer, "trusted.gradcheck", b"")
        return True
    return False


def _mount_overlay(tree: str, options: str) -> bool:
    with suppress(OSError):
        call("mount", "overlay", tree, "overlay", 0, options)
        return True
    return False


def _make_read_only(point: str) -> None:
    try:
        flags = os.statvfs(point).f_flag
    except OSError:  # The script cannot reach it either.
        return
    if flags & os.ST_RDONLY:
        return
    with suppress(OSError):
        kept = flags & _FLAGS_TO_KEEP
        call("mount", None, point, None, _MS_REMOUNT | _MS_BIND | _MS_RDONLY | kept, None)
    # A mount point that a later mount hides may now be a plain folder of an overlay.
    if not os.statvfs(point).f_flag & os.ST_RDONLY and os.path.ismount(point):
        raise OSError(f"{point} cannot be made read-only")


def _read_layer(upper: Path, real: Path, found: Writes) -> None:
    entries = list(os.scandir(upper))
    if not entries and not os.path.lexists(real):
        found[str(real)] = "created"
    if real.is_dir() and any(name.endswith("overlay.opaque") for name in os.listxattr(upper)):
        found.update({str(path): "removed" for path in real.iterdir()})  # It was made anew.
    for entry in entries:
        path = real / entry.name
        found.pop(str(path), None)
        with suppress(OSError):
            if entry.is_dir(follow_symlinks=False):
                _read_layer(Path(entry.path), path, found)
            elif stat.S_ISCHR(entry.stat(follow_symlinks=False).st_mode):  # It marks a removal.
                found[str(path)] = "removed"
            else:
                found[str(path)] = "changed" if os.path.lexists(path) else "created"
