"""The grid's condition, shrink, bisect and hunt."""

import re
import subprocess
from itertools import islice, product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradcheck_harness.cases.case import AXES
from gradcheck_harness.cases.ids import parse_id
from gradcheck_harness.cases.rules import conflict
from gradcheck_harness.engines.releases import KNOWN_RELEASES
from gradcheck_harness.engines.sources import GRAPH_PY, resolve
from gradcheck_harness.explain import neighbours
from gradcheck_harness.explain.condition import failure_condition
from gradcheck_harness.explain.draw import random_cases
from gradcheck_harness.explain.groups import Group
from gradcheck_harness.results import CaseResult

from .helpers import SMALL_FLAGS, edited, read_csv, verdicts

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


def test_shrink_finds_the_smallest_case_and_the_workarounds(cli, tmp_path, device):
    case = "c3-m4-l3-graph_source:1.13.0" + "-model:linear-hidden_size:64" * (device == "cpu")
    finished = cli("shrink", "--case", case, "--device", device, "--out", "s")
    [row] = read_csv("s/cases.csv")
    assert finished.code == 1
    assert [row[k] for k in ("chunks", "microbatches", "layers", "steps")] == ["1", "2", "2", "1"]
    workarounds = re.findall(r"^  (--.*)", finished.out, re.MULTILINE)
    assert workarounds == ["--microbatches 1", "--layers 1", "--graph-source installed"]
    issue = (tmp_path / "s/issue.md").read_text()
    assert (tmp_path / "s/repro.py").read_text() in issue
    assert resolve("1.13.0").sha256 in issue
    assert "lost microbatch 2" in issue


def test_shrink_keeps_to_one_failure_and_drops_all_else(cli):
    noise = (
        "c3-m4-l1-schedule:gpipe-model:mlp-hidden_size:32-seq_len:8-dtype:bf16-outputs:with_none"
    )
    case = f"{noise}-grads:main_grad-delay_wgrad:late-reuse_buffers:true-warmups:1-seed:3"
    cli("shrink", "--case", case, "--bias", "false", "--device", "cpu", "--out", "s")
    [smallest] = verdicts("s")
    # Without main_grad it would still fail, but as another defect.
    assert smallest.endswith(
        "bias:false-grads:main_grad-delay_wgrad:late-reuse_buffers:true-steps:1"
    )
    assert re.match(r"(c1-m2|c2-m1)-l1-model:linear", smallest)


def test_shrink_has_nothing_to_do_for_a_passing_case(cli, tmp_path):
    finished = cli("shrink", "--case", "c1-m1-l1", *SMALL_FLAGS, "--out", "s")
    assert (finished.code, "nothing to shrink" in finished.out) == (0, True)
    assert not (tmp_path / "s/repro.py").exists()


def test_reductions_end_at_the_simplest_case():
    for case in islice(random_cases(1, {}), 25):
        seen = {case}
        while simpler := [
            c for r in neighbours.reductions(case) if (c := neighbours.apply(case, r))
        ]:
            case = simpler[-1]
            assert case not in seen
            seen.add(case)
        assert (case.total_layers, case.microbatches, case.steps, case.model) == (1, 1, 1, "linear")


def test_bisect_over_releases(cli):
    releases = ("--graph-source", ",".join(KNOWN_RELEASES))
    founding = cli("bisect", "--case", "c1-m2-l2", *SMALL_FLAGS)
    assert "The case fails up to 1.13.0 and passes from 2.1.0." in founding.out
    aliasing = cli("bisect", "--case", "c2-m2-l2-reuse_buffers:true", *SMALL_FLAGS, *releases)
    assert "cannot run 1.9.0.post1 to 2.5.0" in aliasing.out
    assert (
        "fails from 2.6.0 to 2.18.0 and passes from 2.19.0. The fix came in 2.19.0." in aliasing.out
    )


def test_bisect_over_commits_leaves_the_checkout_alone(cli, tmp_path):
    def git(*arguments):
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        command = ["git", "-C", tmp_path / "te", *identity, *arguments]
        return subprocess.check_output(command, text=True).strip()

    (file := tmp_path / "te" / GRAPH_PY).parent.mkdir(parents=True)
    git("init", "--quiet")
    commits = []
    for content in (
        resolve("2.1.0").content,
        b"broken(",
        resolve("1.13.0").content,
        resolve("2.2.0").content,
    ):
        file.write_bytes(content)
        git("add", ".")
        git("commit", "--quiet", "-m", "change")
        commits.append(git("rev-parse", "--short=10", "HEAD"))
    file.write_text("unsaved work")
    out = cli("bisect", "--case", "c1-m2-l2", *SMALL_FLAGS, "--checkout", "te").out
    assert f"cannot run {commits[1]}" in out
    assert (
        f"passes up to {commits[0]} and fails on {commits[2]} and passes from {commits[3]}" in out
    )
    assert (file.read_text(), git("rev-parse", "--short=10", "HEAD")) == (
        "unsaved work",
        commits[3],
    )


def test_draws_are_seeded_legal_and_cover_every_value():
    cases = list(islice(random_cases(5, {}), 1500))
    assert (
        cases[:50] == list(islice(random_cases(5, {}), 50)) != list(islice(random_cases(6, {}), 50))
    )
    assert not any(map(conflict, cases))
    for name, axis in AXES.items():
        assert set(axis.kind.choices) - {"literal"} <= {getattr(case, name) for case in cases}, name


def hunt_flags(**fixed):
    """Narrow the draws to reuse, so that one second is enough."""
    fixed |= {"reuse_buffers": "true", "recipe": "none", "weight_cache": "false", "layers": "1"}
    fixed |= {"earlier_capture": "none", "warmups": "1", "delay_wgrad": "none", "steps": "1"}
    fixed |= {"clone_grads": "true", "recompute": "false"}
    return [*SMALL_FLAGS, *(part for name, value in fixed.items() for part in (f"--{name}", value))]


@pytest.mark.parametrize(
    ("known", "code", "standing"), [((), 0, "known: A: reuse"), (("--known", "none"), 1, "NEW")]
)
def test_hunt_groups_failures_and_sets_known_ones_apart(cli, tmp_path, known, code, standing):
    flags = hunt_flags(order="1,2,-2,-1,1,2,-2,-1", input_grad="false")
    finished = cli("hunt", "--seconds", "1", *flags, *known, "--out", "h")
    assert finished.code == code
    [title] = re.findall(r"^Group .*", finished.out, re.MULTILINE)
    assert standing in title
    assert "Needs: reuse_buffers = true, input_grad = false" in (tmp_path / "h/hunt.md").read_text()
    assert (tmp_path / "h/group-1/repro.py").exists() == (standing == "NEW")


def test_a_new_defect_does_not_pass_for_a_known_one(cli, tmp_path):
    # It needs only reuse, and so also breaks the cases listed for A, B, C and D.
    counted = "len(fwd_sample_qs[m_chunk]), "
    source = edited(tmp_path, f"{counted}_num_layers_per_chunk[m_chunk]", f"{counted}99")
    flags = hunt_flags(order="1,1,-1,1,1,-1,-1,-1", input_grad="true", graph_source=source)
    finished = cli("hunt", "--seconds", "1", *flags, "--out", "h")
    assert (finished.code, "1 new, 0 known" in finished.out) == (1, True), finished.out


def test_groups_merge_across_shapes_but_not_across_a_way_out():
    def group(case, *escapes):
        return Group(
            parse_id(f"{case}-model:linear-bias:false"),
            CaseResult("", "fail", cause=case),
            list(escapes),
        )

    aliasing = group("c2-m2-l1-reuse_buffers:true-clone_grads:false", ("chunks", 1))
    assert aliasing.includes(
        group("c1-m3-l2-reuse_buffers:true-clone_grads:false-input_grad:false")
    )
    assert not aliasing.includes(group("c2-m2-l1-reuse_buffers:true-input_grad:false"))
    unfused = group("c1-m1-l1-delay_wgrad:late", ("grads", "main_grad"))
    assert not unfused.includes(
        group("c1-m2-l1-grads:main_grad-delay_wgrad:late-reuse_buffers:true")
    )
    assert not group("c1-m2-l2").includes(aliasing)
