"""Megatron itself, on a GPU."""

from importlib.util import find_spec

import pytest

from gradcheck_harness import verify

from ...helpers import ROOT, read_csv

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_spec("megatron"), reason="needs the extra `megatron`"),
]
EXAMPLE = ROOT / "examples/megatron_job.sh"


def test_the_example_passes(cli):
    finished = cli("megatron", EXAMPLE, "--strict")
    assert (finished.code, "on 4 ranks over 6 steps" in finished.out) == (0, True), finished


def test_the_residual_in_fp32_is_named_among_the_examples_flags(cli):
    finished = cli("megatron", EXAMPLE, "--ranks", "1", "--", "--fp32-residual-connection")
    assert finished.code == 1, finished
    [row] = read_csv("reports/megatron/cases.csv")
    assert "Cause: --fp32-residual-connection." in row["reason"]


def test_a_grid_says_when_the_founding_bug_strikes(cli):
    grid = "--chunks", "1,2", "--microbatches", "1,4", "--layers", "1,2"
    finished = cli("verify", "--workload", "megatron", "--graph-source", "1.13.0", *grid)
    assert "fails exactly when layers ≥ 2 and microbatches ≥ 4" in finished.out, finished


def test_the_known_verdicts_hold():
    verify(ROOT / "configs/megatron-known.toml", strict=True).assert_verified()
