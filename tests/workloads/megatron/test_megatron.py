"""Megatron itself, on a GPU."""

from importlib.util import find_spec

import psutil
import pytest

from gradcheck_harness import verify
from gradcheck_harness.process.pool import Pool

from ...helpers import ROOT, read_csv, shipped

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_spec("megatron"), reason="needs the extra `megatron`"),
]
EXAMPLE = ROOT / "examples/megatron_job.sh"


def test_the_example_passes(cli):
    finished = cli("megatron", EXAMPLE, "--strict")
    assert (finished.code, "on 4 ranks over 5 steps" in finished.out) == (0, True), finished


def test_the_residual_in_fp32_is_named_among_the_examples_flags(cli):
    finished = cli("megatron", EXAMPLE, "--ranks", "1", "--", "--fp32-residual-connection")
    assert finished.code == 1, finished
    [row] = read_csv("reports/megatron/cases.csv")
    assert "Cause: --fp32-residual-connection." in row["reason"]


def test_a_grid_says_when_the_founding_bug_strikes(cli):
    grid = "--chunks", "1,2", "--microbatches", "1,4", "--layers", "1,2"
    finished = cli("verify", "--workload", "megatron", "--graph-source", "1.13.0", *grid)
    assert "fails exactly when layers ≥ 2 and microbatches ≥ 4" in finished.out, finished


def test_under_nccl_the_first_rank_to_fail_is_named_and_no_process_is_left(
    cli, tmp_path, monkeypatch
):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))  # Only caches are really written.
    monkeypatch.setenv("MEGATRON_PIDS", str(tmp_path / "cache/pids"))
    faults = {
        "raise:1:graphed": "The graphed run on rank 1 raised ValueError at faulty_pretrain.py",
        "kill:1:eager": "The eager run on rank 1 died",
        "hang:1:eager": "The eager run on rank 1 hangs at faulty_pretrain.py",
        "hang:0:eager --tensor-model-parallel-size 2": "on rank 0 hangs at faulty_pretrain.py",
    }
    (tmp_path / "faults.toml").write_text(f"""
        [[grid]]
        entry = "{ROOT / "tests/data/faulty_pretrain.py"}"
        chunks = 1
        microbatches = 2
        layers = 1
        megatron_flags = {[f"MEGATRON_FAULT={fault}" for fault in faults]}
    """)
    finished = cli("verify", "faults.toml", "--timeout", "30")
    rows = read_csv("reports/latest/cases.csv")
    assert (finished.code, [row["status"] for row in rows]) == (3, ["error"] * 4), finished
    for row, words in zip(rows, faults.values(), strict=True):
        assert words in row["reason"]
    ranks = list(map(int, (tmp_path / "cache/pids").read_text().split()))
    assert (len(ranks), any(map(psutil.pid_exists, ranks))) == (12, False)


def test_the_known_verdicts_hold():
    results = verify(ROOT / "configs/megatron-known.toml", timeout=60)
    results.assert_verified()
    assert set(results.cases.status) == {"pass", "xfail"}


# For each defect that changes the numbers: a part of its origin's module, and a text of the answer.
ORIGINS = {
    "tracker-redraws-dropout": ("core_attention", "recomputed forward pass"),
    "input-always-bf16": ("layers.0.input_layernorm", "is bfloat16 [32, 2, 128] with graphs"),
    "yarn-table-ignored": ("layers.0.self_attention", "is not given `rotary_pos_emb`"),
    "local-frees-stage-output": ("decoder", "on rank 0. The wrong values then reach rank 1"),
    "local-evaluates-as-in-training": ("core_attention", "in training mode with graphs"),
    "local-drops-alike-on-all-ranks": ("core_attention", "draws random numbers"),
    "local-runs-mtp-in-bf16": ("mtp.layers.0", "FP8 is off with graphs"),
    "partial-graph-skips-weight-cache": ("layers.0.mlp.linear_fc1", "microbatch 2 of 4"),
}


def test_each_defect_gets_an_origin_that_agrees_with_its_cause():
    cases = {}
    for item in shipped("megatron-known"):
        if item.expected and (name := item.expected.reason.partition(":")[0]) in ORIGINS:
            cases.setdefault(name, item.case)
    with Pool("cuda") as pool:  # A pool does not name known defects.
        pool.prepare(list(cases.values()))
        results = pool.results(cases.values())
    wrong = []
    for name, (module, text) in ORIGINS.items():
        result = results[cases[name]]
        print(name, result.seconds, result.reason)
        if not (result.origin and module in result.origin.module and text in result.reason):
            wrong.append(name)
    assert wrong == []
