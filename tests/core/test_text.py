"""Bytes become the text that was saved."""

from pathlib import Path

import pytest

from gradcheck_harness.core.errors import UsageError
from gradcheck_harness.core.text import decode


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize("text", ["# × →", "🚀 ok", "羔辰枷诲" * 9])
def test_valid_utf_8_is_never_read_as_cp1252(text, padding):
    saved = "--num-layers 4\n" * padding + text
    assert decode(saved.encode(), Path("job")) == saved


def test_bytes_that_fit_no_encoding_are_refused():
    with pytest.raises(UsageError, match="job is not text"):
        decode(b"\x81\x8d\x00", Path("job"))
