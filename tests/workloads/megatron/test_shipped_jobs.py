"""The shipped grids of Megatron jobs can run, and keep clear of the known defects."""

import pytest

from gradcheck_harness.core.ids import case_id
from gradcheck_harness.workloads.megatron.case import parts_of
from gradcheck_harness.workloads.megatron.jobs.depth import ends_dense
from gradcheck_harness.workloads.megatron.jobs.graphs import (
    has_fixed_capacity,
    modules_of,
    recomputed,
)

from ...helpers import shipped


@pytest.mark.parametrize("config", ["megatron-known", "megatron-jobs"])
def test_every_shipped_job_can_run_within_eight_ranks(config):
    cases = [item.case for item in shipped(config)]
    assert {(case.workload, case.why_refused()) for case in cases} == {("megatron", None)}
    assert max(case.processes for case in cases) <= 8
    assert len({case.graph_impl for case in cases}) == 3


def has_known_trigger(case):
    flags = case.job.flags
    positions, drops = (
        flags.text("--position-embedding-type"),
        flags.fraction("--attention-dropout"),
    )
    if drops and ("core_attn" in recomputed(flags) or "--recompute-method" in flags):
        return True
    if flags.keys() & {"--optimizer-cuda-graph", "--loss-scale-window", "--use-megatron-fsdp"}:
        return True
    if "--overlap-moe-expert-parallel-comm" in flags and ends_dense(flags):
        return True
    if case.graph_impl == "transformer_engine":
        is_bf16 = "--bf16" in flags and "--fp32-residual-connection" not in flags
        follows_eager_fp8 = modules_of(flags) == {"mlp"} or (
            modules_of(flags) == {"moe_router"} and "--moe-shared-expert-intermediate-size" in flags
        )
        requantizes = case.recipe == "delayed" and follows_eager_fp8
        return not is_bf16 or positions == "yarn" or requantizes or case.graph_source == "1.13.0"
    counts_tokens = "--moe-router-enable-expert-bias" in flags or "global_aux_loss" in flags.words()
    return case.graph_impl == "local" and (
        case.pp_size > 1
        or bool((drops or counts_tokens) and flags.number("--eval-iters"))
        or bool((drops or "--moe-input-jitter-eps" in flags) and "--sequence-parallel" in flags)
        or "--overlap-moe-expert-parallel-comm" in flags
        or (
            "--first-last-layers-bf16" in flags
            and bool(flags.keys() & {"--mtp-num-layers", "--qk-layernorm"})
        )
        or (case.recipe != "none" and "mlp" in recomputed(flags))
        or ("--num-experts" in flags and not has_fixed_capacity(flags))
    )


def test_no_pair_of_flags_hides_behind_a_known_defect():
    assert all(has_known_trigger(item.case) for item in shipped("megatron-known") if item.expected)
    jobs = [item.case for item in shipped("megatron-jobs")]
    assert [case_id(case) for case in jobs if has_known_trigger(case)] == []


def test_no_flag_meets_a_kind_of_graphs_only_on_blackwell():
    def met(cases):
        return {(c.graph_impl, part) for c in cases for part in parts_of(c.megatron_flags)}

    jobs = [item.case for item in shipped("megatron-jobs")]
    assert met(case for case in jobs if case.recipe not in ("mxfp8", "nvfp4")) == met(jobs)
