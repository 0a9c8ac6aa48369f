"""A grid in your own test suite: `pytest examples/test_own_suite.py`."""

import pytest


@pytest.mark.gradcheck(model="own_layer.py:block", chunks=[1, 2], microbatches=[1, 4], layers=2)
def test_graphs_match_eager(gradcheck_case):
    gradcheck_case.verify()
