"""Lists Transformer Engine's releases, and downloads their small Python-only wheels to a cache."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from ..core.errors import UsageError, suggest
from ..core.values import RELEASE

_PARALLEL_FETCHES = 4
# A downloaded wheel is only read, so the user's restrictions on installing do not apply to it. One
# example is the constraint that pins Transformer Engine in NGC containers. These variables lift the
# restrictions, even if a config file sets them. The user's choice of package index still holds.
_NO_INSTALL_RESTRICTIONS = {
    **dict.fromkeys(("PIP_CONSTRAINT", "UV_CONSTRAINT", "UV_OVERRIDE"), os.devnull),
    **dict.fromkeys(("PIP_REQUIRE_VIRTUALENV", "PIP_REQUIRE_HASHES", "UV_REQUIRE_HASHES"), "false"),
}
# Releases before the first of these have no wheel. `all_releases` asks pip for newer releases.
KNOWN_RELEASES = (
    *("1.9.0.post1", "1.10.0", "1.11.0", "1.12.0", "1.13.0"),
    *("2.1.0", "2.2.0", "2.3.0", "2.4.0", "2.5.0", "2.6.0", "2.6.0.post1", "2.7.0", "2.8.0"),
    *("2.9.0", "2.10.0", "2.11.0", "2.12.0", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0"),
    *("2.16.1", "2.17.0", "2.17.1", "2.18.0", "2.19.0", "2.20.2", "2.21.0"),
)
NEWEST_TESTED = KNOWN_RELEASES[-1]
"""The release that the source `installed` stands for if Transformer Engine is not installed."""


def cache_folder() -> Path:
    """Return the folder for downloaded wheels: `GRADCHECK_CACHE`, or one in the user's cache."""
    if chosen := os.environ.get("GRADCHECK_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gradcheck-harness")


def predates(release: str, version: str) -> bool:
    """Return whether `release` is older than `version`, ignoring a suffix such as `+40c69e7`."""
    return _numbers(release)[:3] < _numbers(version)[:3]


def fetch_wheel(release: str) -> Path:
    """Return the path of a release's wheel, and download the wheel first if it is not cached."""
    folder, pattern = cache_folder(), f"transformer_engine-{release}-*.whl"
    if cached := sorted(folder.glob(pattern)):
        return cached[0]
    if _numbers(release) < _numbers(KNOWN_RELEASES[0]):
        raise UsageError(
            f"Transformer Engine {release} has no wheel: none exists before {KNOWN_RELEASES[0]}. "
            f"Use a checkout, as in --graph-source TransformerEngine@v{release.removesuffix('.0')}."
        )
    folder.mkdir(parents=True, exist_ok=True)
    # The finished download is renamed into place, so that another run never reads a partial wheel.
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        done = _download(release, Path(staging))
        for wheel in Path(staging).glob(pattern):
            return wheel.replace(folder / wheel.name)
    detail = done.stderr.strip().rpartition("\n")[2].strip()
    hint = "" if release in KNOWN_RELEASES else f" {suggest(release, KNOWN_RELEASES)}"
    raise UsageError(
        f"cannot fetch Transformer Engine {release} ({detail or 'no wheel was found'}).{hint} "
        f"Without a network, put its wheel in {folder} or in the folder that GRADCHECK_CACHE names."
    )


def _download(release: str, folder: Path) -> subprocess.CompletedProcess[str]:
    """Download a release's wheel into `folder` with pip, or with uv if this Python has no pip."""
    wanted = "--no-deps", "--only-binary=:all:", f"transformer-engine=={release}"
    if find_spec("pip") or not (uv := os.environ.get("UV") or shutil.which("uv")):
        return _pip(
            "download", "--ignore-requires-python", "--retries=2", f"--dest={folder}", *wanted
        )
    # An environment that uv created has no pip, and only uv's settings name its package index. uv
    # cannot save a wheel, so it installs into a scratch folder, which is then zipped again.
    unpacked = folder / "unpacked"
    done = _run(uv, "pip", "install", f"--python={sys.executable}", f"--target={unpacked}", *wanted)
    if not done.returncode:
        with zipfile.ZipFile(
            folder / f"transformer_engine-{release}-py3-none-any.whl", "w"
        ) as wheel:
            for path in unpacked.rglob("*"):
                wheel.write(path, path.relative_to(unpacked))
    return done


def prefetch(releases: Sequence[str]) -> dict[str, UsageError]:
    """Fetch several releases' wheels in parallel, and return the error of each that failed."""
    with ThreadPoolExecutor(_PARALLEL_FETCHES) as threads:
        fetches = {release: threads.submit(fetch_wheel, release) for release in releases}
    errors = {release: future.exception() for release, future in fetches.items()}
    return {release: error for release, error in errors.items() if isinstance(error, UsageError)}


def all_releases() -> list[str]:
    """Return the releases that have a wheel, oldest first. Offline, return `KNOWN_RELEASES`."""
    listing = _pip("index", "versions", "--retries=0", "--timeout=10", "transformer-engine").stdout
    found = {match[0] for match in RELEASE.finditer(listing)}
    later = [release for release in found if _numbers(release) > _numbers(NEWEST_TESTED)]
    return [*KNOWN_RELEASES, *sorted(later, key=_numbers)]


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)]


def _pip(*arguments: str) -> subprocess.CompletedProcess[str]:
    """Run this Python's pip, or the pip on the PATH if this Python has none."""
    other = None if find_spec("pip") else shutil.which("pip3") or shutil.which("pip")
    pip = [other] if other else [sys.executable, "-m", "pip"]
    return _run(*pip, "--disable-pip-version-check", *arguments)


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | _NO_INSTALL_RESTRICTIONS
    )
