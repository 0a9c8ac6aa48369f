"""Transformer Engine's releases, and a cache of their small Python-only wheels."""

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
# Rules for what may be installed, such as the pin of TE in NGC's containers, do not concern a wheel
# that is only read. These override them, also where a config file sets them. The index stays.
_NOT_AN_INSTALL = {
    **dict.fromkeys(("PIP_CONSTRAINT", "UV_CONSTRAINT", "UV_OVERRIDE"), os.devnull),
    **dict.fromkeys(("PIP_REQUIRE_VIRTUALENV", "PIP_REQUIRE_HASHES", "UV_REQUIRE_HASHES"), "false"),
}
# Earlier releases have no wheel. `all_releases` asks pip for later ones.
KNOWN_RELEASES = (
    *("1.9.0.post1", "1.10.0", "1.11.0", "1.12.0", "1.13.0"),
    *("2.1.0", "2.2.0", "2.3.0", "2.4.0", "2.5.0", "2.6.0", "2.6.0.post1", "2.7.0", "2.8.0"),
    *("2.9.0", "2.10.0", "2.11.0", "2.12.0", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0"),
    *("2.16.1", "2.17.0", "2.17.1", "2.18.0", "2.19.0", "2.20.2", "2.21.0"),
)
NEWEST_TESTED = KNOWN_RELEASES[-1]
"""What `installed` means where TE is not."""


def cache_folder() -> Path:
    if chosen := os.environ.get("GRADCHECK_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gradcheck-harness")


def predates(release: str, version: str) -> bool:
    """Return whether a release is older than a version, which may be that of a local build."""
    return _numbers(release)[:3] < _numbers(version)[:3]


def fetch_wheel(release: str) -> Path:
    folder, pattern = cache_folder(), f"transformer_engine-{release}-*.whl"
    if cached := sorted(folder.glob(pattern)):
        return cached[0]
    if _numbers(release) < _numbers(KNOWN_RELEASES[0]):
        raise UsageError(
            f"Transformer Engine {release} has no wheel: none exists before {KNOWN_RELEASES[0]}. "
            f"Use a checkout, as in --graph-source TransformerEngine@v{release.removesuffix('.0')}."
        )
    folder.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so that another run never finds half a wheel.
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
    wanted = "--no-deps", "--only-binary=:all:", f"transformer-engine=={release}"
    if find_spec("pip") or not (uv := os.environ.get("UV") or shutil.which("uv")):
        return _pip(
            "download", "--ignore-requires-python", "--retries=2", f"--dest={folder}", *wanted
        )
    # An environment of uv's has no pip, and its index is in uv's settings. uv can only unpack.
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
    """Fetch several wheels at once, and return what went wrong with any of them."""
    with ThreadPoolExecutor(_PARALLEL_FETCHES) as threads:
        fetches = {release: threads.submit(fetch_wheel, release) for release in releases}
    found = {release: future.exception() for release, future in fetches.items()}
    return {release: error for release, error in found.items() if isinstance(error, UsageError)}


def all_releases() -> list[str]:
    """Return the releases with a wheel, oldest first. Without a network, the known ones."""
    listing = _pip("index", "versions", "--retries=0", "--timeout=10", "transformer-engine").stdout
    found = {match[0] for match in RELEASE.finditer(listing)}
    later = [release for release in found if _numbers(release) > _numbers(KNOWN_RELEASES[-1])]
    return [*KNOWN_RELEASES, *sorted(later, key=_numbers)]


def _numbers(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)]


def _pip(*arguments: str) -> subprocess.CompletedProcess[str]:
    other = None if find_spec("pip") else shutil.which("pip3") or shutil.which("pip")
    pip = [other] if other else [sys.executable, "-m", "pip"]
    return _run(*pip, "--disable-pip-version-check", *arguments)


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    environment = dict(os.environ) | _NOT_AN_INSTALL
    return subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
