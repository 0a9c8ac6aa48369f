"""A known defect gets its name by evidence, and nothing else gets that name."""

import re
from dataclasses import replace

import pytest

from gradcheck_harness.core.failure import Exceptional, HostRead, NoReplay, WrongNumbers
from gradcheck_harness.core.ids import parse_id
from gradcheck_harness.process.pool import Pool
from gradcheck_harness.search.known_defects import known_defects
from gradcheck_harness.workloads.megatron.known_defects import KNOWN_DEFECTS as OF_JOBS
from gradcheck_harness.workloads.stack.known_defects import KNOWN_DEFECTS as OF_STACKS

from ..helpers import LAYERS, ONE_CASE, ROOT, SMALL_FLAGS, edited, read_csv, shipped

OWN = {
    "reuse-overwrites-keyword-gradient": (
        "c1-m1-l3-model:tests.data.kinds:TrainableKeyword-reuse_buffers:true"
    ),
    "backward-under-autocast": f"c1-m1-l1-model:{LAYERS}:WideRouter-dtype:fp32-torch_autocast:true",
}


def name_of(item):
    return item.expected.reason.partition(":")[0]


def test_each_known_defect_gets_its_own_name_and_no_other(device):
    names = {item.case: name_of(item) for item in shipped("known-defects") if item.expected}
    names |= {parse_id(text): name for name, text in OWN.items()}
    if device == "cpu":
        small = {"hidden_size": 16, "seq_len": 4}
        names = {replace(case, **small): name for case, name in names.items() if not case.why_gpu()}
    with Pool(device) as pool:
        pool.prepare(list(names))
        said = known_defects(pool, pool.results(names, confirm=False).items())
    assert {case: re.findall(r"known defect ([\w-]+)", text) for case, text in said.items()} == {
        case: [name] for case, name in names.items()
    }


def test_the_report_gives_the_name_the_workaround_and_the_fix(cli):
    finished = cli("verify", *ONE_CASE, *SMALL_FLAGS, "--graph-source", "1.13.0")
    [row] = read_csv("reports/latest/cases.csv")
    said = (
        "known defect graphs-swap-parameters: a graph is given another layer's parameters, so "
        "their gradients are lost. Workaround: one layer per chunk. TE 2.1.0 fixes it."
    )
    assert (finished.code, said in finished.out, said in row["reason"]) == (1, True, True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("g.copy_(grad)", "g.copy_(2 * grad)"),  # its controls fail too
        (  # its controls pass, and it spoils other tensors
            "static_input_surface[i].copy_(inputs[i])",
            "static_input_surface[i].copy_(inputs[i] * (1 + (len(sample_args) == 4)))",
        ),
    ],
)
def test_a_new_defect_with_the_settings_of_an_old_one_gets_no_name(cli, tmp_path, old, new):
    finished = cli("verify", *ONE_CASE, *SMALL_FLAGS, "--graph-source", edited(tmp_path, old, new))
    assert (finished.code, "known defect" in finished.out) == (1, False), finished


def test_the_built_in_transformer_has_no_part_that_leaves_autocast(cli, device):
    case = "c1-m1-l1-hidden_size:32-seq_len:8-dtype:fp32-dropout:0.1-torch_autocast:true"
    assert cli("verify", "--case", case, "--device", device).code == 0


@pytest.mark.parametrize(
    ("layer", "device"),
    [("WideRouter", "cpu"), pytest.param("Ops", "cuda", marks=pytest.mark.gpu)],
)
def test_an_autocast_inside_the_layer_is_the_way_around_it(cli, layer, device):
    case = f"c1-m1-l1-model:{LAYERS}:{layer}WithOwnAutocast-dtype:fp32"
    assert cli("verify", "--case", case, "--device", device, "--strict").code == 0


FAILURES = {
    "tracker-redraws-dropout": WrongNumbers(other_tracker=True),
    "local-shares-rotary-table": Exceptional(message="assert fwd_buffer_reuse_ref_count == 0"),
    "local-refuses-te-checkpoint": Exceptional(message="Checkpointing is not compatible with"),
    "local-bf16-layer-raises": Exceptional(message="Saved FP8 metadata does not match"),
    "local-skips-overlapped-layers": NoReplay(),
    "local-ignores-moe-modules": NoReplay(),
    "optimizer-graph-freezes-settings": WrongNumbers(tensor_kind="weight"),
    "optimizer-graph-counts-zeros": HostRead(),
    "te-graphs-refuse-fsdp-hooks": Exceptional(message="Modules must not have hooks registered"),
    "overlap-skips-final-norm": WrongNumbers(setting="--overlap-moe-expert-parallel-comm"),
}


def test_each_known_job_fits_its_finding_whose_controls_are_other_jobs():
    for item in shipped("megatron-known"):
        if item.expected and ":" in item.expected.reason:
            failure = FAILURES.get(name_of(item), WrongNumbers())
            fitting = (f for f in OF_JOBS if isinstance(failure, f.fails_as))
            [finding] = [f for f in fitting if f.could_be(item.case, failure)]
            assert finding.name == name_of(item)
            for control in finding.controls:
                other = item.case.changed(control(item.case))
                assert other.job.flags != item.case.job.flags


@pytest.mark.parametrize(
    ("findings", "page"), [(OF_STACKS, "findings"), (OF_JOBS, "megatron-defects")]
)
def test_each_name_leads_to_a_section(findings, page):
    titles = re.findall(r"^#+ (.*)", (ROOT / f"docs/{page}.md").read_text(), re.MULTILINE)
    assert {finding.name for finding in findings} <= set(titles)
