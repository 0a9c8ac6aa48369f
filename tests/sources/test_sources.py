"""Where a graph.py comes from, and what it offers."""

import zipfile

import pytest

from gradcheck_harness import verify, verify_case
from gradcheck_harness.sources.files import GRAPH_PY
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
