"""Megatron itself, on a GPU."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from gradcheck_harness import verify
from gradcheck_harness.core.limits import DEFAULT_TIMEOUT
from gradcheck_harness.process.pool import Pool

from ...helpers import COMMAND, LAUNCH_FILES, ROOT, environment, read_csv, run, shipped

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_spec("megatron"), reason="needs the extra `megatron`"),
]
EXAMPLE = ROOT / "examples/megatron_job.sh"
UNCOMPILED = "TORCHDYNAMO_DISABLE=1"
RAMP = "--start-weight-decay 0.01 --end-weight-decay 0.1 --weight-decay-incr-style linear"
# Folders that each hold a checkout of Megatron-LM, or a wheel from `pip install --target`.
OTHER_MEGATRONS = os.environ.get("OTHER_MEGATRONS", "").split()


def reason_of(cli, *arguments):
    """Check a job, with the compiler off to save time. Return the exit code and the reason."""
    finished = cli("megatron", *arguments, UNCOMPILED)
    [row] = read_csv("reports/megatron/cases.csv")
    print(finished.out)
    return finished.code, row["reason"]


def test_a_model_that_loses_its_final_norm_fails_and_its_flag_is_named(cli):
    flags = "--num-experts 4 --moe-layer-freq 2 --expert-model-parallel-size 2 "
    flags += "--moe-token-dispatcher-type alltoall --overlap-moe-expert-parallel-comm"
    code, reason = reason_of(cli, "--no-search", "--", *flags.split())
    assert (code, "Cause: --overlap-moe-expert-parallel-comm," in reason) == (1, True)
    assert "forward pass of decoder.final_layernorm" in reason
    assert "overlap-skips-final-norm" in reason


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "`FusedSGD.step` is given 0.000833, the value at capture"),
        (f"--optimizer adam {RAMP}", "`FusedAdam.step` is given 0.046, the value at capture"),
    ],
)
def test_what_the_optimizers_graph_freezes_is_traced(cli, flags, words):
    code, reason = reason_of(
        cli, LAUNCH_FILES / "sgd_lr_frozen.sh", "--no-search", "--", *flags.split()
    )
    assert (code, words in reason, "optimizer-graph-freezes-settings" in reason) == (1, True, True)


def test_a_flag_that_breaks_the_real_capture_breaks_the_checked_one(cli):
    code, reason = reason_of(cli, LAUNCH_FILES / "syncs_dropped.sh", "--no-search", "--")
    assert (code, "optimizer-graph-counts-zeros" in reason) == (3, True)


def test_fsdp_runs_and_tes_graphs_refuse_it(cli):
    flags = "--no-search", "--", "--use-megatron-fsdp", "--megatron-fsdp-main-grads-dtype", "fp32"
    code, reason = reason_of(cli, *flags)
    assert (code, "on 2 ranks over 5 steps" in reason) == (0, True)
    code, reason = reason_of(cli, *flags, "--cuda-graph-impl", "transformer_engine")
    assert (code, "te-graphs-refuse-fsdp-hooks" in reason) == (3, True)


@pytest.mark.skipif(not find_spec("mamba_ssm"), reason="needs mamba-ssm and causal-conv1d")
def test_a_hybrid_model_passes_in_a_pipeline(cli):
    flags = (
        "--hybrid-layer-pattern M-M*E|MEM*-|M-M*E|MEM*E --pipeline-model-parallel-size 2 --bf16 "
    )
    flags += "--hidden-size 4096 --num-attention-heads 32 --seq-length 8192 --num-experts 8 "
    flags += "--disable-bias-linear --hidden-dropout 0 --attention-dropout 0"
    code, reason = reason_of(cli, "--no-search", "--", *flags.split())
    assert (code, "on 2 ranks over 5 steps" in reason) == (0, True)


@pytest.mark.skipif(find_spec("flash_attn") is not None, reason="FlashAttention is installed")
def test_a_missing_package_is_named(cli):
    code, reason = reason_of(cli, "--", "--attention-backend", "flash")
    assert (code, "needs the package flash-attn" in reason) == (3, True)


@pytest.mark.parametrize("folder", OTHER_MEGATRONS, ids=[Path(f).name for f in OTHER_MEGATRONS])
@pytest.mark.parametrize(
    ("flags", "codes", "words"),
    [
        ("--num-experts 4 --moe-grouped-gemm --moe-token-dispatcher-type alltoall", [0], "bit for"),
        # Before 0.20, Megatron cannot run this flag even without graphs.
        ("--fp32-residual-connection", [1, 3], "Cause: --fp32-residual-connection."),
        (
            "--no-search --cuda-graph-modules mlp --fp8-format hybrid --hidden-dropout 0",
            [1],
            "in the forward pass of decoder.layers.0.mlp.linear_fc1",
        ),
    ],
    ids=["healthy", "residual", "weight cache"],
)
def test_another_megatron(tmp_path, folder, flags, codes, words):
    script, given = Path(folder, "pretrain_gpt.py"), flags.split()
    options = ["--entry", script] if script.exists() else []
    options += [given.pop(0)] if "--no-search" in given else []
    command = *COMMAND, "megatron", *options, "--", UNCOMPILED, *given
    finished = run(*command, cwd=tmp_path, env=environment(PYTHONPATH=folder))
    print(finished.out)
    assert (finished.code in codes, words in finished.out) == (True, True), finished.err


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
    # The limit also covers start-up, which can take over 30 s beside other tests.
    finished = cli("verify", "faults.toml", "--timeout", "75")
    rows = read_csv("reports/latest/cases.csv")
    assert (finished.code, [row["status"] for row in rows]) == (3, ["error"] * 4), finished
    for row, words in zip(rows, faults.values(), strict=True):
        assert words in row["reason"]
    ranks = list(map(int, (tmp_path / "cache/pids").read_text().split()))
    assert (len(ranks), any(map(psutil.pid_exists, ranks))) == (12, False)


def test_the_neutral_flags_change_no_bit():
    verify(ROOT / "configs/megatron-neutral.toml").assert_verified()


def test_a_job_that_hangs_is_answered_at_the_pace_of_its_reference(cli):
    flags = "--cuda-graph-impl local --pipeline-model-parallel-size 2 --hidden-size 256 "
    flags += "--num-attention-heads 4 --seq-length 128"
    code, reason = reason_of(cli, "--", *flags.split())
    limit = re.search(r"hangs at .*: it took no optimizer step for (\d+) s", reason)
    assert (code, bool(limit) and int(limit[1]) < DEFAULT_TIMEOUT) == (3, True)
    assert "local-frees-stage-output" in reason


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
