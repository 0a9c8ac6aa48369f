"""Fitting keeps whatever can interact with a graph, and follows the user's own Megatron."""

import argparse
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcheck_harness.core.errors import UsageError
from gradcheck_harness.core.workload import make_case
from gradcheck_harness.workloads.megatron.jobs.fit import fit
from gradcheck_harness.workloads.megatron.jobs.graphs import without_graphs
from gradcheck_harness.workloads.megatron.jobs.job import Job
from gradcheck_harness.workloads.megatron.jobs.options import Table, groups_of, options, using
from gradcheck_harness.workloads.megatron.jobs.plain import neutral_flags, plain_flags
from gradcheck_harness.workloads.megatron.jobs.read import read_job
from gradcheck_harness.workloads.megatron.releases import require_supported

from ...helpers import LAUNCH_FILES

OVERLAP = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"


def fitted(text):
    return fit(Job.from_text(f"--num-layers 4 {text}")).job


def as_run(job):
    """Return the flags that reach the ranks, which go through the job's case."""
    return make_case(fit(job).axes()).job.flags


def test_the_learning_rate_still_changes_after_the_capture():
    flags = as_run(read_job(LAUNCH_FILES / "sgd_lr_frozen.sh", {}))
    assert flags.text("--lr-decay-style") == "cosine"
    assert flags.number("--cuda-graph-warmup-steps") < flags.number("--lr-warmup-iters") < 5
    assert 0 < flags.fraction("--lr-warmup-init") < flags.fraction("--lr")


@pytest.mark.parametrize(
    ("own", "kept"),
    [
        ("", "--lr-decay-style linear --min-lr 1e-4"),
        ("--lr-decay-style constant --lr-warmup-fraction 0.01", "--lr-warmup-iters 3"),
        ("--lr-warmup-samples 100000 --lr-decay-style WSD", "--lr-wsd-decay-iters 5"),
        ("--decoupled-lr 1e-5", "--decoupled-lr 2e-3"),
        ("--weight-decay-incr-style linear --end-weight-decay 0.1", "--end-weight-decay 0.1"),
        ("--fp16", "--loss-scale-window 3"),
        ("--save /real/place --save-interval 2000", "--save checkpoints --save-interval 4"),
        (
            "--timing-log-level 2 --check-for-spiky-loss",
            "--timing-log-level 2 --check-for-spiky-loss",
        ),
        (
            "--micro-batch-size 4 --eval-micro-batch-size 1",
            "--micro-batch-size 2 --eval-micro-batch-size 1",
        ),
        ("--eval-iters -1 --eval-interval 10", "--eval-iters 0"),
        ("--mtp-num-layers 7", "--mtp-num-layers 2"),
        ("--disable-mamba-mem-eff-path", "--disable-mamba-mem-eff-path"),
        ("--use-megatron-fsdp", "--cuda-graph-impl full_iteration"),
    ],
)
def test_a_small_version_stays(own, kept):
    plan = fit(Job.from_text(f"--num-layers 4 {own}"))
    assert Job.from_text(kept).flags.items() <= make_case(plan.axes()).job.flags.items()
    assert fit(Job(plan.job.flags, plan.job.environment, plan.ranks)).changed == {}


def test_a_constant_schedule_and_a_fixed_scale_stay_so():
    flags = fitted("--lr-decay-style constant --lr-warmup-iters 0 --fp16 --loss-scale 8").flags
    assert flags.keys().isdisjoint(("--min-lr", "--lr-warmup-iters", "--loss-scale-window"))


def test_what_would_break_the_real_capture_stays():
    flags = as_run(read_job(LAUNCH_FILES / "syncs_dropped.sh", {}))
    assert {"--log-num-zeros-in-grad", "--check-for-large-grads"} <= flags.keys()
    assert "--no-check-for-nan-in-loss-and-grad" not in flags


@pytest.mark.parametrize(
    "flag", ["--save-dgrads-interval 9", "--log-straggler", "--rerun-mode report_stats"]
)
def test_what_watches_or_repeats_the_passes_is_a_gap(flag):
    assert list(fitted(flag).unchecked) == flag.split()[:1]


def test_the_eager_run_loses_every_flag_that_needs_a_graph():
    flags = as_run(read_job(LAUNCH_FILES / "mhc_split.sh", {}))
    assert "--mhc-recompute-attn-cuda-graph-split" in flags
    assert [flag for flag in without_graphs(flags) if "graph" in flag] == []


def test_a_value_that_only_a_fork_has_needs_its_entry():
    job = read_job(LAUNCH_FILES / "fork_value.sh", {})
    with pytest.raises(UsageError, match=r"--optimizer is 'forkopt'.* as --entry"):
        fit(job)
    assert fit(job, entry="fork.py").job.flags["--optimizer"] == ("forkopt",)


def test_an_absurd_number_of_prediction_layers_is_refused():
    with pytest.raises(UsageError, match="over the limit of 10,000 layers"):
        fitted("--mtp-num-layers 1000000000")


def test_an_unknown_number_of_ranks_must_be_given(cli, tmp_path):
    (tmp_path / "job.sh").write_text("\ntorchrun --nproc-per-node $(count) t.py --num-layers 4")
    finished = cli("megatron", "job.sh", "--plan")
    assert (finished.code, "line 2: the number of ranks" in finished.err) == (2, True), finished
    plans = (cli("megatron", "job.sh", "--plan", "--json", "--world-size", n) for n in (1, 8))
    assert [json.loads(finished.out)["ranks"] for finished in plans] == [1, 2]


@pytest.mark.parametrize(
    ("own", "neutral"),
    [
        (OVERLAP, ["--overlap-param-gather", "--overlap-grad-reduce"]),
        (f"{OVERLAP} --optimizer muon", []),
        (f"{OVERLAP} --use-megatron-fsdp", []),
        ("--recompute-granularity selective", ["--recompute-granularity"]),
        ("--recompute-granularity selective --recompute-modules mlp mhc", []),
        ("--moe-shared-expert-overlap --optimizer-cpu-offload", []),
    ],
)
def test_the_plain_job_lacks_only_flags_that_were_measured_to_change_no_bit(own, neutral):
    flags = fitted(f"--attention-dropout 0 --hidden-dropout 0 {own}").flags
    assert neutral_flags(flags) == neutral
    assert without_graphs(flags).keys() - plain_flags(flags).keys() == set(neutral)


def older(**changed):
    """Return a table without --cuda-graph-modules, as Megatron's was before 0.18."""
    table = {flag: option for flag, option in options().items() if flag != "--cuda-graph-modules"}
    impl = table["--cuda-graph-impl"]._replace(choices=["none", "local", "transformer_engine"])
    scope = table["--cuda-graph-scope"]._replace(**changed)
    return Table("an older one", table | {"--cuda-graph-impl": impl, "--cuda-graph-scope": scope})


@pytest.mark.parametrize(
    ("table", "own", "spelled"),
    [
        (older(), "--num-experts 8", "--cuda-graph-scope attn moe_router"),
        (older(choices=["full", "attn"]), "--num-experts 8", "--cuda-graph-scope attn"),
        (older(), "--cuda-graph-impl local --cuda-graph-modules mlp", "--cuda-graph-scope mlp"),
        (
            older(),
            "--cuda-graph-impl full_iteration",
            "--cuda-graph-impl local --cuda-graph-scope full_iteration",
        ),
    ],
)
def test_graphs_are_spelled_as_the_users_megatron_spells_them(table, own, spelled):
    with using(table):
        job = fitted(own)
    assert Job.from_text(spelled).flags.items() <= job.flags.items()
    assert ("--cuda-graph-modules" in job.flags, job.unchecked) == (False, {})


def test_no_flag_of_the_model_is_dropped_for_the_section_that_lists_it():
    parser = argparse.ArgumentParser()
    parser.add_argument_group("vision").add_argument("--qk-layernorm", action="store_true")
    parser.add_argument_group("validation").add_argument("--fork-gate", type=int)
    parser.add_argument_group("logging").add_argument("--fork-verbose", action="store_true")
    with using(Table("a fork", options() | Table.from_groups("", groups_of(parser)).options)):
        flags = fitted("--qk-layernorm --fork-gate 2 --fork-verbose").flags
    assert [flag for flag in flags if "fork" in flag or "qk" in flag] == [
        "--qk-layernorm",
        "--fork-gate",
    ]


@pytest.mark.parametrize("version", ["0.16.1", "0.22.0rc0", "1.0"])
def test_an_unsupported_wheel_is_named_as_our_limit(version):
    with pytest.raises(UsageError, match=r"only 0\.17 to 0\.21\. That is a limit of gradcheck"):
        require_supported(version)


@given(
    st.lists(st.text("M*-E", min_size=2, max_size=9), min_size=1, max_size=4),
    st.sampled_from([1, 2]),
)
def test_a_hybrid_pattern_keeps_its_kinds_its_last_layer_and_its_stages(stages, ranks):
    pattern = "|".join(stages * ranks)
    plan = fit(
        Job.from_words(
            [f"--hybrid-layer-pattern=M{pattern}", f"--pipeline-model-parallel-size={ranks}"]
        )
    )
    short = plan.job.flags.text("--hybrid-layer-pattern")
    assert (set(short) - {"|"}, short[-1]) == (set(f"M{pattern}") - {"|"}, pattern[-1])
    assert len(short.replace("|", "")) == plan.job.flags.number("--num-layers") <= 16
    assert short.count("|") + 1 == (min(len(stages), 2) * ranks if ranks > 1 else 1)
    assert fit(Job(plan.job.flags, plan.job.environment, plan.ranks)).changed == {}
