"""A fitted job meets Megatron's rules, stated here anew, and keeps what makes bugs appear."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcheck_harness.core.config import load_plan
from gradcheck_harness.core.errors import UsageError
from gradcheck_harness.core.ids import case_id, parse_id
from gradcheck_harness.core.workload import make_case
from gradcheck_harness.workloads.megatron.jobs.depth import (
    ends_dense,
    has_dense_layers,
    resampled,
)
from gradcheck_harness.workloads.megatron.jobs.fit import fit
from gradcheck_harness.workloads.megatron.jobs.graphs import without_graphs
from gradcheck_harness.workloads.megatron.jobs.job import Job
from gradcheck_harness.workloads.megatron.jobs.options import options
from gradcheck_harness.workloads.megatron.jobs.refusals import refusals

OVERLAPPED_MTP = (
    "--bf16 --num-experts 4 --expert-model-parallel-size 2 --overlap-moe-expert-parallel-comm "
    "--cuda-graph-modules attn --mtp-num-layers 1"
)
KINDS = {
    "tensor": "--tensor-model-parallel-size",
    "pipeline": "--pipeline-model-parallel-size",
    "context": "--context-parallel-size",
    "expert": "--expert-model-parallel-size",
}


@st.composite
def jobs(draw):
    def pick(*values):
        return draw(st.sampled_from(values))

    tensor, pipeline, context = pick(1, 2, 4, 8), pick(1, 2, 3, 4, 16), pick(1, 1, 2, 4)
    expert, chunks, each = pick(1, 1, 2, 8), pick(1, 2, 5) if pipeline > 1 else 1, pick(1, 2, 3, 6)
    heads, stages = tensor * context * pick(1, 3, 8), pipeline * chunks
    split = pick("even", "per chunk", "accounts", "ends", "layout") if pipeline > 1 else "even"
    virtual = f"--num-virtual-stages-per-pipeline-rank {chunks}" * (chunks > 1)
    layers, pipe = {
        "even": (stages * each, virtual),
        "per chunk": (stages * each, f"--num-layers-per-virtual-pipeline-stage {each}"),
        "accounts": (
            stages * (each + 1) - 2,
            f"{virtual} --account-for-embedding-in-pipeline-split "
            "--account-for-loss-in-pipeline-split",
        ),
        "ends": (
            stages * (each + 1) - chunks,
            f"{virtual} --decoder-first-pipeline-num-layers {each * chunks}",
        ),
        "layout": (
            (stages - 2) * each + 3,
            f"--pipeline-model-parallel-layout Ett|{('t' * each + '|') * (stages - 2)}tL",
        ),
    }[split]
    replicas, batch = expert * pick(1, 2), pick(1, 4)
    text = f"""
        --num-layers {layers} {pipe} --hidden-size {heads * pick(64, 80, 128)} --bf16
        --num-attention-heads {heads} --seq-length {2 * context * tensor * pick(5, 1024)}
        --ffn-hidden-size {tensor * pick(100, 1376)} --micro-batch-size {batch}
        --global-batch-size {batch * replicas * pipeline * pick(1, 64)}
        {KINDS["tensor"]} {tensor} {KINDS["pipeline"]} {pipeline} {KINDS["context"]} {context}
        {pick("", f"--group-query-attention --num-query-groups {tensor * context}")}
    """
    if expert > 1:
        text += f"{KINDS['expert']} {expert} --num-experts {expert * pick(1, 3, 16)} "
        text += f"--moe-router-topk {pick(1, 2)} --moe-layer-freq [0]+[1]*{layers - 1}"
    job = Job.from_text(text)
    job.world_size = tensor * pipeline * context * replicas
    return job


def layers_by_stage(flags):
    """As Megatron shares them out, or an assertion where it would refuse."""
    number, ranks = flags.number, flags.number(KINDS["pipeline"])
    layers, chunks = number("--num-layers"), number("--num-virtual-stages-per-pipeline-rank", 1)
    if layout := flags.text("--pipeline-model-parallel-layout"):
        counts = [stage.count("t") for stage in layout.split("|")]
        assert (sum(counts), len(counts) % ranks) == (layers, 0)
        return counts
    if first := number("--decoder-first-pipeline-num-layers"):
        assert first % chunks == 0
        assert (layers - first) % ((ranks - 1) * chunks) == 0
        return [
            first // chunks,
            *[(layers - first) // (ranks - 1) // chunks] * (ranks - 1),
        ] * chunks
    slots = layers + sum(flag.startswith("--account-for") for flag in flags)
    each = number("--num-layers-per-virtual-pipeline-stage") or slots // ranks // chunks
    assert slots % (ranks * chunks * each) == 0
    return [each] * (slots // each)


@settings(max_examples=300)
@given(jobs(), st.sampled_from([None, None, 1, 2, 3, 6, 16]))
def test_a_fitted_job_divides_as_megatron_demands(job, most):
    plan = fit(job, most)
    flags, number = plan.job.flags, plan.job.flags.number
    tensor, pipeline, context, expert = map(number, KINDS.values())
    assert plan.ranks <= (most or 8)
    assert plan.ranks % (tensor * pipeline * context) == 0
    assert plan.ranks % (tensor * pipeline * expert) == 0
    heads, groups = number("--num-attention-heads"), number("--num-query-groups", 1)
    assert number("--hidden-size") % heads == heads % tensor == heads % groups == 0
    assert groups % tensor == 0 or tensor % groups == 0
    assert number("--ffn-hidden-size") % tensor == number("--num-experts") % expert == 0
    assert number("--seq-length") % (tensor * context * min(context, 2)) == 0
    per_microbatch = number("--micro-batch-size") * plan.ranks // (tensor * pipeline * context)
    microbatches, rest = divmod(number("--global-batch-size"), per_microbatch)
    stages = layers_by_stage(flags)
    is_virtual = len(stages) > pipeline
    assert microbatches > rest == 0
    assert not is_virtual or (pipeline > 1 and microbatches % pipeline == 0)
    if "--moe-layer-freq" in flags:
        assert flags.text("--moe-layer-freq").count(",") + 1 == number("--num-layers")

    for flag in KINDS.values():
        lost = number(flag) == 1 < job.flags.number(flag)
        assert lost == (flag in plan.job.unchecked)
    own = layers_by_stage(job.flags)
    assert max(stages) >= min(2, max(own))
    if pipeline > 1:
        assert is_virtual == (len(own) > job.flags.number(KINDS["pipeline"]))
    if job.flags.number("--global-batch-size") >= 64 * job.world_size:
        assert microbatches > (2 * (pipeline - 1) + pipeline if is_virtual else pipeline)


@given(jobs())
def test_a_fitted_job_is_fitted_already_and_its_case_runs_it(job):
    plan = fit(job)
    again = fit(Job(plan.job.flags, plan.job.environment, plan.ranks))
    assert (again.changed, again.ranks) == ({}, plan.ranks)
    case = make_case(plan.axes())
    assert (case.job.flags, case.processes) == (plan.job.flags, plan.ranks)
    assert parse_id(case_id(case)) == case


def test_nothing_that_loads_saves_or_logs_to_a_service_survives():
    risky = r"--(.*-)?(load|save|wandb|tensorboard|dir|data-path|ckpt|checkpoint)(-(?!balanc).*)?"
    names = [flag for flag in options() if re.fullmatch(risky, flag)]
    names += ["--fork-output-dir", "--fork-save-every"]
    words = [w for flag in names for w in (flag, "x")[: 2 - _is_switch(flag)]]
    plan = fit(Job.from_words(["--num-layers", "2", *words]), entry="fork.py")
    assert len(names) > 80
    assert plan.job.flags.keys().isdisjoint(names)
    smuggled = make_case({"megatron_job": plan.axes()["megatron_job"]})
    assert parse_id(case_id(smuggled) + "+20--save+20x") == smuggled


def _is_switch(flag):
    return flag in options() and options()[flag].is_switch


@pytest.mark.parametrize(
    ("flags", "unchecked"),
    [
        ("--tp-comm-overlap", "--tp-comm-overlap"),
        ("--swiglue", "--swiglue"),
        ("--num-experts 8 --moe-token-dispatcher-type flex", "--moe-token-dispatcher-type"),
        ("--recompute-granularity full", "--recompute-granularity"),
        ("--rampup-batch-size 8 8 100", "--rampup-batch-size"),
    ],
)
def test_what_is_left_out_is_listed(flags, unchecked):
    assert list(fit(Job.from_text(f"--num-layers 4 {flags}")).job.unchecked) == [unchecked]


@pytest.mark.parametrize(
    "graphs", ["--external-cuda-graph --cuda-graph-scope attn", "--cuda-graph-impl local"]
)
def test_the_eager_run_differs_in_the_graph_flags_alone(graphs):
    flags = fit(Job.from_text(f"--num-layers 4 {graphs}")).job.flags
    eager = without_graphs(flags)
    assert eager == {flag: words for flag, words in flags.items() if "cuda-graph" not in flag}


def test_the_counts_of_a_grid_become_flags():
    case = parse_id("c2-m4-l3-recipe:current-workload:megatron-dp_size:2")
    words = str(case.job)
    for part in (
        *("--num-layers 12 ", "--num-virtual-stages-per-pipeline-rank 2", "--global-batch-size 16"),
        *("--fp8-recipe tensorwise", "--cuda-graph-impl transformer_engine", "--train-iters 5"),
    ):
        assert part in words
    assert (case.processes, case.why_refused()) == (4, None)
    assert "groups of at least" in parse_id("c2-m1-l1-workload:megatron").why_refused()
    assert "Et|t|tt|ttL" in str(parse_id("c2-m4-l1+2-workload:megatron").job)


def test_lists_of_flags_are_dimensions_of_a_grid(tmp_path):
    (config := tmp_path / "grid.toml").write_text("""
        [[grid]]
        workload = "megatron"
        exclude = { megatron_flags = "--swiglu --qk-layernorm" }
        megatron_flags.mlp = ["", "--swiglu"]
        megatron_flags.attention = ["", "--qk-layernorm", "NVTE_FUSED_ATTN=0"]
    """)
    assert [item.case.megatron_flags for item in load_plan(config, {})] == [
        *("", "--qk-layernorm", "NVTE_FUSED_ATTN=0"),
        *("--swiglu", "NVTE_FUSED_ATTN=0 --swiglu"),
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--num-layers 4", "follows from the axis layers"),
        ("--save here", "--save cannot be given"),
        ("--num-experts", "has no value"),
        ("--num-experts many", "takes a number"),
    ],
)
def test_further_flags_that_would_mislead_are_refused(cli, flags, words):
    finished = cli("list", "--megatron-flags", flags)
    assert (finished.code, words in finished.err) == (2, True), finished


def test_a_job_without_batch_sizes_gets_several_microbatches():
    flags = fit(Job.from_text("--num-layers 4")).job.flags
    assert flags.number("--global-batch-size") == 4 * flags.number("--micro-batch-size")


@pytest.mark.parametrize(
    ("modules", "world_size", "asked", "ranks"),
    [
        ("attn moe_router", 8, None, 4),
        ("attn moe_router", 8, 8, 8),
        ("attn moe_router", 16, None, 8),
        ("attn moe", 8, None, 8),
    ],
)
def test_eight_ranks_are_not_spent_on_the_split_of_eager_experts_alone(
    modules, world_size, asked, ranks
):
    split = "--expert-tensor-parallel-size"
    job = Job.from_text(
        "--num-layers 8 --tensor-model-parallel-size 4 --pipeline-model-parallel-size 2 "
        f"--num-experts 8 --expert-model-parallel-size 2 {split} 2 "
        f"--cuda-graph-impl transformer_engine --cuda-graph-modules {modules}"
    )
    job.world_size = world_size
    plan = fit(job, asked)
    kept = [plan.job.flags.number(f"--{kind}-model-parallel-size") for kind in ("tensor", "expert")]
    assert (plan.ranks, min(kept), plan.job.flags.number(split)) == (ranks, 2, ranks // 4)
    assert list(plan.job.unchecked) == [split] * (ranks == 4)


def test_the_warm_up_leaves_three_steps_on_graphs():
    flags = fit(Job.from_text("--cuda-graph-impl local --cuda-graph-warmup-steps 50")).job.flags
    assert flags.number("--train-iters") - flags.number("--cuda-graph-warmup-steps") == 3


@pytest.mark.parametrize(("impl", "batches"), [("transformer_engine", 1), ("full_iteration", 4)])
def test_an_evaluation_is_long_enough_to_replay_its_own_graph(impl, batches):
    job = Job.from_text(f"--cuda-graph-impl {impl} --eval-interval 100 --eval-iters 10")
    assert fit(job).job.flags.number("--eval-iters") == batches


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--context-parallel-size 2", "in fp32"),
        (f"{OVERLAPPED_MTP} --moe-layer-freq 2", "only after an MoE layer"),
        (f"{OVERLAPPED_MTP} --moe-layer-freq [1,1,1,0]", "only after an MoE layer"),
        (f"{OVERLAPPED_MTP} --moe-layer-freq [0,1,1,1]", ""),
    ],
)
def test_what_megatron_refuses_only_at_its_first_step(flags, words):
    job = Job.from_text(f"--num-layers 4 --position-embedding-type rope {flags}")
    assert [words in refusal.reason for refusal in refusals(job.flags)] == [True] * bool(words)


def test_a_pattern_keeps_its_last_layer_whose_kind_the_prediction_layers_take():
    assert resampled([0, 1] * 30, 5) == [0, 1, 0, 1, 1]


@pytest.mark.parametrize(("layers", "period"), [(9, 2), (10, 2), (10, 3), (12, 3), (12, 1)])
@pytest.mark.parametrize("stages", [1, 2])
def test_a_period_keeps_the_kind_of_the_last_layer_too(layers, period, stages):
    ends = f"--decoder-last-pipeline-num-layers {layers - 8}" * (stages > 1)
    job = Job.from_text(
        f"--num-layers {layers} --num-experts 4 --moe-layer-freq {period} "
        f"--pipeline-model-parallel-size {stages} {ends}"
    )
    flags = fit(job).job.flags
    assert (ends_dense(flags), has_dense_layers(flags)) == ((layers - 1) % period > 0, period > 1)


@pytest.mark.parametrize(("given", "fitted"), [("32", "8"), ("4", "4")])
def test_ranks_on_one_gpu_open_no_more_connections_than_cudas_default(given, fitted):
    plan = fit(Job.from_text(f"CUDA_DEVICE_MAX_CONNECTIONS={given} --num-layers 4"))
    assert plan.job.environment["CUDA_DEVICE_MAX_CONNECTIONS"] == fitted
    assert ("CUDA_DEVICE_MAX_CONNECTIONS" in plan.changed) == (given != fitted)


def test_too_few_steps_for_a_capture_are_refused():
    with pytest.raises(UsageError, match="Use 5 or more"):
        fit(Job.from_text("--num-layers 4"), steps=2)
