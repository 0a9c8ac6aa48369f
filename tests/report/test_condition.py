"""The condition that separates a grid's failures from the rest."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcheck_harness.report.condition import failure_condition

NAMES = ["chunks", "layers", "grads", "reuse"]
ROWS = list(product([1, 2, 3], [1, 2, 3], ["a", "b", "c"], [False, True]))


@pytest.mark.parametrize(
    ("fails", "text"),
    [
        (lambda c, n, g, r: c > 1 and n > 2, "layers ≥ 3 and chunks ≥ 2"),
        (lambda c, n, g, r: r and g != "b", "grads ≠ b and reuse = true"),
        (
            lambda c, n, g, r: c == 1 or (r and g == "a"),
            "chunks = 1 or (grads = a and reuse = true)",
        ),
        (lambda c, n, g, r: (c + n) % 2 == r, None),
        (lambda c, n, g, r: True, None),
    ],
)
def test_the_condition(fails, text):
    found = failure_condition(NAMES, ROWS, [fails(*row) for row in ROWS])
    assert found == (text and f"fails exactly when {text}")


@given(st.lists(st.tuples(st.sampled_from(ROWS), st.booleans()), max_size=8))
def test_a_stated_condition_is_true_of_every_case(outcomes):
    found = failure_condition(NAMES, [row for row, _ in outcomes], [bad for _, bad in outcomes])
    code = (found or "").removeprefix("fails exactly when ").replace(" = ", " == ")
    code = code.replace("≥", ">=").replace("≤", "<=").replace("≠", "!=")
    words = {"a": "a", "b": "b", "c": "c", "true": True, "false": False}
    for row, bad in outcomes if found else ():
        assert eval(code, words | dict(zip(NAMES, row, strict=True))) == bad
