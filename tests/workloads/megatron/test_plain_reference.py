"""The plain reference, the user's own parser and the limit for a hang, around the toy Megatron."""

import json

import pytest

from gradcheck_harness.workloads.megatron.jobs.graphs import shifts_within_steps
from gradcheck_harness.workloads.megatron.jobs.job import Job
from gradcheck_harness.workloads.megatron.jobs.plain import is_compared_in_two_stages, neutral_flags
from gradcheck_harness.workloads.megatron.trainer import patience

from ...helpers import LAUNCH_FILES
from .test_runs import OUT, TOY, check

EXPERT_OVERLAP = "--overlap-moe-expert-parallel-comm"
RECOMPUTATION = "--recompute-granularity", "selective", "--attention-dropout", "0"
TWO_STAGES = *RECOMPUTATION, "--hidden-dropout", "0.5", "--cuda-graph-impl", "full_iteration"
ONE_RANK = "--no-search", "--ranks", "1"


def runs():
    return [path.stem.partition("-")[2] for path in sorted((OUT / "script-output").iterdir())]


def test_a_healthy_job_takes_two_runs_and_names_what_its_reference_lacks(cli):
    finished, row = check(cli, *RECOMPUTATION, "--save", "real", "--save-interval", "100")
    assert (finished.code, runs()) == (0, ["plain", "graphed"]), finished
    assert "without graphs, and without --recompute-granularity." in row["reason"]


@pytest.mark.parametrize("granularity", ["selective", "full"])
@pytest.mark.parametrize(
    ("impl", "dropout", "is_reseeded", "has_two_stages"),
    [
        ("local", 0.1, True, False),
        ("full_iteration", 0.1, False, True),
        ("full_iteration", 0, False, False),
    ],
)
def test_a_shift_by_recomputation_is_reseeded_only_outside_a_capture(
    granularity, impl, dropout, is_reseeded, has_two_stages
):
    flags = Job.from_text(
        f"--cuda-graph-impl {impl} --recompute-granularity {granularity} "
        f"--attention-dropout 0 --hidden-dropout {dropout}"
    ).flags
    assert shifts_within_steps(flags, compares_graphs=True) == is_reseeded
    assert shifts_within_steps(flags, compares_graphs=False)
    assert is_compared_in_two_stages(flags) == has_two_stages
    assert neutral_flags(flags) == ["--recompute-granularity"]


def test_recomputation_with_dropout_in_one_graph_is_compared_with_the_plain_job(cli):
    finished, row = check(cli, *TWO_STAGES, options=ONE_RANK)
    assert (finished.code, runs()[:3]) == (0, ["eager", "graphed", "plain"]), finished
    assert "the plain job, which also lacks --recompute-granularity," in row["reason"]


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("MEGATRON_TOY_WRONG_RECOMPUTATION=1", 1, "Cause: --recompute-granularity, which"),
        ("MEGATRON_TOY_SHORT_PLAIN_JOB=1", 3, "3 optimizer steps in the plain job, and 5 in"),
        (f"{EXPERT_OVERLAP} --overlap-grad-reduce", 3, f"Cause: {EXPERT_OVERLAP}, which"),
    ],
)
def test_the_second_stage_finds_what_goes_wrong_without_graphs(cli, flags, code, words):
    finished, row = check(cli, *TWO_STAGES, *flags.split(), options=ONE_RANK)
    assert (finished.code, words in row["reason"]) == (code, True), finished


def test_a_fault_that_needs_no_graph_fails_and_its_flag_is_named(cli):
    finished, row = check(cli, *RECOMPUTATION, EXPERT_OVERLAP, options=ONE_RANK)
    assert (finished.code, row["module"]) == (1, "decoder.final_layernorm"), finished
    assert f"Cause: {EXPERT_OVERLAP}, which should make no difference" in row["reason"]
    assert "Only the plain job executes" in row["reason"]


def test_an_exception_that_needs_no_graph_is_not_blamed_on_graphs(cli):
    finished, row = check(cli, EXPERT_OVERLAP, "--overlap-grad-reduce", options=ONE_RANK)
    assert (finished.code, row["cause"]) == (3, "eager AssertionError"), finished
    assert f"Cause: {EXPERT_OVERLAP}, which" in row["reason"]


def test_the_run_that_confirms_a_fault_of_the_graphs_also_clears_the_neutral_flags(cli):
    finished, row = check(cli, "--delay-wgrad-compute", "MEGATRON_TOY_FAULT=backward:0:graphed")
    assert (finished.code, runs()) == (1, ["plain", "graphed", "second-eager", "graphed"]), finished
    assert "The graphs are to blame" in row["reason"]


def test_a_flag_that_megatron_cannot_run_at_all_is_found(cli):
    _, row = check(cli, "--swiglu", "MEGATRON_TOY_FAULT=raise:0:eager", options=())
    assert "Cause: MEGATRON_TOY_FAULT=raise:0:eager." in row["reason"]


def test_a_learning_rate_that_the_optimizers_graph_freezes_is_traced(cli):
    finished = cli("megatron", LAUNCH_FILES / "sgd_lr_frozen.sh", *TOY, "--no-search")
    assert (finished.code, "is given 0.0025, the value at capture" in finished.out) == (1, True)
    assert "known defect optimizer-graph-freezes-settings" in finished.out


def test_a_plan_follows_the_entrys_own_parser(cli):
    def plan(release, *flags):
        given = f"MEGATRON_TOY_RELEASE={release}", "--num-layers", "4", *flags
        return cli("megatron", *TOY, "--plan", "--json", "--", *given)

    fork = json.loads(plan("fork", "--optimizer", "forkopt", "--fork-gate", "--fork-gat").out)
    assert ("forkopt" in fork["flags"], "--fork-gate" in fork["flags"]) == (True, True)
    assert "Did you mean '--fork-gate'?" in fork["unchecked"]["--fork-gat"]
    assert "offers only adam, forkopt" in plan("fork", "--optimizer", "sgd").err
    assert "--cuda-graph-scope" in json.loads(plan("0.17", "--num-experts", "4").out)["flags"]
    assert "only Megatron 0.15 and later" in json.loads(plan("0.14").out)["remarks"][-1]


@pytest.mark.parametrize(
    ("release", "code", "words"),
    [("0.17", 0, "1 pass"), ("0.14", 3, "That is a limit of gradcheck-harness")],
)
def test_a_grids_flags_are_spelled_for_the_megatron_that_runs_them(cli, release, code, words):
    flags = "--megatron-flags", f"MEGATRON_TOY_RELEASE={release}", "--graph-impl", "full_iteration"
    finished = cli("verify", *TOY, "--case", "c1-m2-l1-pp_size:1", *flags)
    assert (finished.code, words in finished.out) == (code, True), finished


@pytest.mark.parametrize(
    ("pace", "steps", "timeout", "is_probed", "limit"),
    [
        (20, 2, 300, False, 60),
        (2, 2, 300, False, 30),
        (20, 2, 300, True, 240),
        (200, 2, 300, False, 300),
        (20, 0, 300, False, 300),  # The first step may build kernels.
        (0, 2, 300, False, 300),  # The reference has not ended yet.
        (20, 2, 900, False, 900),
    ],
)
def test_the_limit_for_a_hang_follows_the_references_pace(pace, steps, timeout, is_probed, limit):
    assert patience(pace, steps, timeout, is_probed) == limit
