"""Transformer Engine's releases, and a cache of their small Python-only wheels."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..cases.values import RELEASE
from ..errors import UsageError, suggest

_PARALLEL_FETCHES = 4
# Earlier releases have no wheel. `all_releases` asks pip for later ones.
KNOWN_RELEASES = (
    *("1.9.0.post1", "1.10.0", "1.11.0", "1.12.0", "1.13.0"),
    *("2.1.0", "2.2.0", "2.3.0", "2.4.0", "2.5.0", "2.6.0", "2.6.0.post1", "2.7.0", "2.8.0"),
    *("2.9.0", "2.10.0", "2.11.0", "2.12.0", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0"),
    *("2.16.1", "2.17.0", "2.17.1", "2.18.0", "2.19.0", "2.20.2", "2.21.0"),
)


def cache_folder() -> Path:
    if chosen := os.environ.get("GRADCHECK_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gradcheck-harness")


def fetch_wheel(release: str) -> Path:
    folder, pattern = cache_folder(), f"transformer_engine-{release}-*.whl"
    if cached := sorted(folder.glob(pattern)):
        return cached[0]
    folder.mkdir(parents=True, exist_ok=True)
    # Renamed into place, so that another run never finds half a wheel.
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        options = "--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--retries=2"
        done = _pip("download", *options, "--dest", staging, f"transformer-engine=={release}")
        for wheel in Path(staging).glob(pattern):
            return wheel.replace(folder / wheel.name)
    detail = done.stderr.strip().rpartition("\n")[2]
    hint = "" if release in KNOWN_RELEASES else f" {suggest(release, KNOWN_RELEASES)}"
    raise UsageError(
        f"cannot fetch Transformer Engine {release} ({detail or 'pip found no wheel'}).{hint} "
        f"Without a network, put its wheel in {folder} or in the folder that GRADCHECK_CACHE names."
    )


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
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)
