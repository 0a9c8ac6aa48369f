"""Real releases against their measured verdicts, on both engines."""

import re

import pytest

from gradcheck_harness import verify
from gradcheck_harness.core.config import load_plan, read_flags
from gradcheck_harness.core.ids import case_id
from gradcheck_harness.sources.files import resolve
from gradcheck_harness.sources.releases import KNOWN_RELEASES, prefetch

from ...helpers import ROOT, SMALL, edited, pattern, read_csv, shipped, unconfirmed

HEALTHY = "......... ......... ........."
FOUNDING_DEFECT = "....XX.XX ....XX.XX ....XX.XX"


def grid(**axes):
    return [item.case for item in load_plan(None, read_flags(axes))]


def on(device):
    """The CPU gets small layers. The README's example and test_matrix.py have the default ones."""
    return {"device": device, **(SMALL if device == "cpu" else {})}


def test_the_installed_release_passes_bit_for_bit(device):
    results = verify(**on(device))
    assert pattern(results) == HEALTHY
    assert (results.gradients.max_abs_error == 0).all()
    assert set(results.gradients.kind) == {"param_grad", "input_grad", "output", "state"}


def test_1_13_loses_gradients(device, tmp_path):
    results = verify(graph_source="1.13.0", **on(device), out=tmp_path)
    assert pattern(results) == FOUNDING_DEFECT
    assert results.exit_code == 1
    summary = (tmp_path / "summary.md").read_text(encoding="utf-8")
    assert "fails exactly when layers ≥ 2 and microbatches ≥ 2." in summary
    rows = results.gradients.query("case.str.startswith('c1-m2-l2') and step == 1")
    assert len(rows) > 4
    for row in rows.query("kind == 'param_grad'").itertuples():
        assert row.diagnosis == f"lost microbatch {2 if '.layer1.' in row.tensor else 1}"
    [case] = results.cases.query("case.str.startswith('c1-m2-l2')").itertuples()
    assert case.module.startswith("chunk1.layer2"), case.reason
    assert (
        "in microbatch 1 of 2. That module's forward pass is right, and its backward pass is not."
        in case.reason
    )
    assert re.search(r"- chunk1\.layer\d\.\S+, step 1: relative error", summary)


def test_the_first_proposed_fix_fails_elsewhere(device, tmp_path):
    by_layer = "        for c in callables:\n            for i in range(num_microbatches):\n"
    swapped = "        for i in range(num_microbatches):\n            for c in callables:\n"
    results = verify(graph_source=edited(tmp_path, by_layer, swapped, "1.13.0"), **on(device))
    assert pattern(results) == "......... ...XXXXXX ...XXXXXX"


def test_every_release_gives_its_known_row():
    assert prefetch(KNOWN_RELEASES) == {}
    digests = [resolve(release).sha256 for release in KNOWN_RELEASES]
    distinct = list(dict(zip(digests, KNOWN_RELEASES, strict=True)).values())
    cases = grid(graph_source=distinct, steps=2, warmups=1, **SMALL)
    assert len(cases) == 27 * len(distinct)
    for case, result in zip(cases, unconfirmed(cases), strict=True):
        several = case.layers != (1,) and case.microbatches > 1
        broken = case.graph_source.startswith("1.") and several
        assert result.status == ("fail" if broken else "pass"), result.case


def test_2_18_aliases_gradients_with_reuse(device):
    sizes = {**SMALL, "model": "mlp", "steps": 1, "warmups": 1} if device == "cpu" else {}
    settings = {"graph_source": "2.18.0", "device": device, **sizes}
    assert pattern(verify(reuse_buffers=True, **settings)) == "..X.XXXXX .XXXXXXXX XXXXXXXXX"
    assert pattern(verify(reuse_buffers=True, grads="preallocated", **settings)) == HEALTHY
    assert pattern(verify(**settings)) == HEALTHY


@pytest.mark.parametrize("config", ["known-defects", "upstream-reports"])
def test_each_defect_reproduces_and_each_control_passes(device, config):
    sizes = {"hidden_size": 32, "seq_len": 8} if device == "cpu" else {}
    cases = verify(ROOT / f"configs/{config}.toml", device=device, **sizes).cases
    for row in cases.itertuples():
        needs_gpu = (
            row.recipe != "none"
            or "Wrapper" in row.model
            or row.expected.startswith(("delayed-mlp-bias", "backward-under-autocast"))
        )
        wanted = "skipped" if needs_gpu and device == "cpu" else "xfail" if row.expected else "pass"
        assert row.status == wanted, (row.case, row.reason)


@pytest.mark.gpu
@pytest.mark.parametrize("config", ["default", "megatron", "full"])
def test_healthy_configs_raise_no_false_alarm(config):
    results = verify(ROOT / f"configs/{config}.toml", device="cuda")
    results.assert_verified()
    skipped = results.cases.query("status == 'skipped'")
    assert (skipped.recipe.isin(["mxfp8", "nvfp4"]) | (skipped.attention != "auto")).all()
    histories = results.gradients.tensor.str.endswith("scaling_bwd.amax_history")
    assert histories.any() == (results.cases.recipe == "delayed").any()


def test_the_cpu_engine_agrees_with_a_gpu():
    on_gpu = {row["case"]: row for row in read_csv(ROOT / "reports/gpu/cases.csv")}
    cases = [item.case for item in shipped("parity")]
    assert list(on_gpu) == list(map(case_id, cases))
    assert sum(row["status"] == "fail" for row in on_gpu.values()) > 50
    for row in unconfirmed(cases):
        gpu = on_gpu[row.case]
        if "in another stream" in gpu["reason"]:
            assert gpu["status"] == "error"  # the emulation has no streams; see docs/engines.md
        else:
            assert row.status == gpu["status"], row.case
