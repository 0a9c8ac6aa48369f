"""Where a graph.py comes from, and what it offers."""

import shutil
import zipfile
from pathlib import Path

import pytest

from gradcheck_harness import verify, verify_case
from gradcheck_harness.sources import releases
from gradcheck_harness.sources.files import GRAPH_PY, resolve
from gradcheck_harness.sources.releases import fetch_wheel

from ..helpers import SMALL


@pytest.mark.parametrize(
    ("release", "axes", "lack"),
    [
        ("2.5.0", {"reuse_buffers": True}, "buffer reuse"),
        ("2.5.0", {"layers": "1+2"}, "uneven chunks"),
        ("1.9.0.post1", {"rotary": "shared"}, "keyword arguments"),
        ("2.9.0", {"delay_wgrad": "late", "model": "linear"}, "delayed weight gradients"),
    ],
)
def test_what_a_release_lacks_is_skipped_with_the_reason(release, axes, lack):
    [row] = verify_case(graph_source=release, device="cpu", **axes).cases.itertuples()
    assert row.status == "skipped"
    assert lack in row.reason


def test_a_wheel_a_checkout_and_a_file_are_sources(tmp_path, device):
    wheel = fetch_wheel("1.13.0")
    with zipfile.ZipFile(wheel) as archive:
        file = archive.extract(GRAPH_PY, tmp_path)
    sources = [wheel, tmp_path, file]
    results = verify(
        graph_source=sources, chunks=1, microbatches=2, layers=2, device=device, **SMALL
    )
    assert list(results.cases.status) == ["fail"] * 3


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_release_is_fetched_past_a_pin_and_without_pip(tmp_path, monkeypatch, installer):
    (index := tmp_path / "index").mkdir()
    wheel = Path(shutil.copy(fetch_wheel("1.13.0"), index))
    (pins := tmp_path / "pins.txt").write_text("transformer-engine==2.8.0\n")
    for name in ("PIP", "UV"):
        monkeypatch.setenv(f"{name}_CONSTRAINT", str(pins))
        monkeypatch.setenv(f"{name}_FIND_LINKS", str(index))
    for name in ("PIP_NO_INDEX", "UV_OFFLINE"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("GRADCHECK_CACHE", str(tmp_path / "cache"))
    if installer == "uv":
        monkeypatch.setenv("UV", pytest.importorskip("uv").find_uv_bin())
        monkeypatch.setattr(releases, "find_spec", lambda _: None)
    assert resolve("1.13.0").content == resolve(str(wheel)).content
