"""Shrink, bisect and hunt."""

import re
import signal
import subprocess
from functools import partial
from itertools import islice
from types import SimpleNamespace

import pytest

from gradcheck_harness.core.failure import Crash, Exceptional, WrongNumbers
from gradcheck_harness.core.ids import parse_id
from gradcheck_harness.core.results import CaseResult
from gradcheck_harness.process.pool import Pool
from gradcheck_harness.search.shrink import reductions
from gradcheck_harness.sources.files import GRAPH_PY, resolve
from gradcheck_harness.sources.releases import KNOWN_RELEASES
from gradcheck_harness.workloads.stack.hunt import search as hunt
from gradcheck_harness.workloads.stack.hunt.draw import random_cases
from gradcheck_harness.workloads.stack.hunt.search import Group
from gradcheck_harness.workloads.stack.investigation import _trial

from .. import helpers
from ..helpers import COMMAND, SMALL_FLAGS, edited, environment, read_csv, shipped, verdicts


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
    trial = "repro.py was not run" if device == "cpu" else "and shows the failure: "
    for text in (finished.out, issue, (tmp_path / "s/repro.py").read_text()):
        assert trial in text


DIFFERS = "print('2 tensors differ'); raise SystemExit(1)"
RAISES_TWICE = "try: {}['key']\nfinally: raise RuntimeError('the capture has failed')"


@pytest.mark.parametrize(
    ("script", "failure", "outcome"),
    [
        (DIFFERS, WrongNumbers(), "shows the failure: 2 tensors differ"),
        ("print('all equal')", WrongNumbers(), "does NOT show the failure: all equal"),
        ("import lost", WrongNumbers(), "fails in ANOTHER way: ModuleNotFoundError"),
        ("import os; os._exit(1)", WrongNumbers(), "fails in ANOTHER way"),
        ("import os; os._exit(1)", Crash(), "shows the failure"),
        (RAISES_TWICE, Exceptional(exception="KeyError"), "shows the failure: KeyError: 'key'"),
        ("import lost", Exceptional(exception="KeyError"), "fails in ANOTHER way"),
        (DIFFERS, Exceptional(exception="KeyError"), "fails in ANOTHER way"),
    ],
)
def test_a_reproducer_counts_only_if_it_fails_as_its_case_does(script, failure, outcome):
    case, info = parse_id("c1-m1-l1"), SimpleNamespace(engine="cuda", device="a GPU")
    with Pool("cpu", jobs=1) as pool:
        pool.prepare([case])
        sentence = _trial(pool, info, case, CaseResult("", "fail", failure=failure), script)
    assert sentence.startswith(f"repro.py was run on a GPU, and {outcome}")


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
        while simpler := [c for r in reductions(case) if (c := case.changed(r))]:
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
    git = partial(helpers.git, tmp_path / "te")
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
    file.write_bytes(resolve("1.13.0").content)
    only_last = "--graph-source", "te", "--range", "HEAD~1.."
    out = cli("bisect", "--case", "c1-m2-l2", *SMALL_FLAGS, *only_last).out
    assert "and fails from the working files." in out


def test_bisect_does_not_pass_when_the_newest_version_raises(cli, tmp_path):
    helpers.wrapped(tmp_path, before="raise ValueError")
    finished = cli("bisect", "--case", "c1-m1-l1", *SMALL_FLAGS, "--graph-source", "2.1.0,graph.py")
    assert (finished.code, "The newest, graph.py, has no verdict." in finished.out) == (3, True)


def test_bisect_within_a_range_and_with_errors_as_failures(cli):
    case = "--case", "c1-m1-l1-evaluation:graphed", *SMALL_FLAGS, "--range", "2.10..v2.12"
    finished = cli("bisect", *case, "--errors-are-bad")
    assert "The case passes up to 2.10.0 and fails from 2.11.0." in finished.out
    assert (finished.code, "2.11.0 to 2.12.0" in finished.out) == (1, True)
    assert cli("bisect", *case).code == 3


@pytest.mark.parametrize(
    ("text", "words"),
    [("2.10", "is not A..B"), ("2.12..2.10", "runs backwards"), ("main..", "is no release")],
)
def test_a_bad_range(cli, text, words):
    finished = cli("bisect", "--case", "c1-m1-l1", "--range", text)
    assert (finished.code, words in finished.err) == (2, True), finished


def test_many_commits_are_halved_unless_both_ends_agree(cli, tmp_path):
    git = partial(helpers.git, tmp_path / "te")
    (file := tmp_path / "te" / GRAPH_PY).parent.mkdir(parents=True)
    git("init", "--quiet")
    commits = []
    for number in range(20):
        release = "1.13.0" if 2 <= number < 9 else "2.1.0"
        file.write_bytes(resolve(release).content + b"\n" * (number % 2))
        git("add", ".")
        git("commit", "--quiet", "-m", "change")
        commits.append(git("rev-parse", "--short=10", "HEAD"))
    command = "bisect", "--case", "c1-m2-l2", *SMALL_FLAGS, "--checkout", "te"
    later = cli(*command, "--range", f"{commits[2]}..").out
    assert (
        f"The fix came in {commits[9]}.\nIt ran 6 of 18 commits, by halving. That assumes" in later
    )
    assert f"fails from {commits[2]} to {commits[8]}" in cli(*command).out
    assert "halving" not in cli(*command, "--every").out


def hunt_flags(**fixed):
    """Narrow the draws to reuse, so that one second is enough."""
    fixed |= {"reuse_buffers": "true", "recipe": "none", "weight_cache": "false", "layers": "1"}
    fixed |= {"earlier_capture": "none", "warmups": "1", "delay_wgrad": "none", "steps": "1"}
    fixed |= {"clone_grads": "true", "recompute": "false"}
    return [*SMALL_FLAGS, *(part for name, value in fixed.items() for part in (f"--{name}", value))]


@pytest.mark.parametrize(
    ("known", "code", "standing"),
    [((), 0, "known: reuse-drops-requires-grad"), (("--known", "none"), 1, "NEW")],
)
def test_hunt_groups_failures_and_sets_known_ones_apart(cli, tmp_path, known, code, standing):
    flags = hunt_flags(order="1,2,-2,-1,1,2,-2,-1", input_grad="false")
    finished = cli("hunt", "--seconds", "1", *flags, *known, "--out", "h")
    assert finished.code == code
    [title] = re.findall(r"^Group .*", finished.out, re.MULTILINE)
    assert standing in title
    assert "Needs: reuse_buffers = true, input_grad = false" in (tmp_path / "h/hunt.md").read_text()
    assert (tmp_path / "h/group-1/repro.py").exists() == (standing == "NEW")


def test_a_hunt_past_its_time_still_sets_known_defects_apart(monkeypatch):
    tiny = "model:linear-hidden_size:32-seq_len:8-batch_size:1-bias:false-steps:1"
    triggers = (
        "c1-m2-l1-schedule:shared_order-clone_grads:false",
        "c2-m1-l2-reuse_buffers:true-clone_grads:false",
        "c2-m1-l2-reuse_buffers:true-graph_source:2.18.0",
    )
    cases = [parse_id(f"{trigger}-{tiny}") for trigger in triggers]
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(hunt, "time", clock)
    with Pool("cpu", jobs=1) as pool:
        pool.prepare(cases)
        search = hunt.Hunt(pool, iter(cases), [i for i in shipped("known-defects") if i.expected])
        for count, _ in enumerate(search.run(1), 1):
            clock.monotonic = partial(int, 2 * (count == len(cases)))
    assert [result.status for result in search.failures()] == ["xfail"] * 3


def test_a_killed_hunt_keeps_the_failures_that_it_found(cli, tmp_path):
    flags = hunt_flags(order="1,2,-2,-1,1,2,-2,-1", input_grad="false")
    journal, command = tmp_path / "h/journal.jsonl", [*COMMAND, "hunt", *flags, "--out", "h"]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.DEVNULL) as process:
        helpers.wait_for_lines(journal, 2, process)
        process.send_signal(signal.SIGKILL)
    finished = cli("report", "h", "--out", "h")
    assert (finished.code, "incomplete" in finished.out) == (1, True)


def test_a_new_defect_does_not_pass_for_a_known_one(cli, tmp_path):
    # It needs only reuse, and so also breaks the cases listed for the defects of reuse.
    counted = "len(fwd_sample_qs[m_chunk]), "
    source = edited(tmp_path, f"{counted}_num_layers_per_chunk[m_chunk]", f"{counted}99")
    flags = hunt_flags(order="1,1,-1,1,1,-1,-1,-1", input_grad="true", graph_source=source)
    finished = cli("hunt", "--seconds", "1", *flags, "--out", "h")
    assert (finished.code, "1 new, 0 known" in finished.out) == (1, True), finished.out


def test_groups_merge_across_shapes_but_not_across_a_way_out():
    def group(case, *escapes):
        return Group(
            parse_id(f"{case}-model:linear-bias:false"),
            CaseResult("", "fail", failure=Exceptional(exception=case)),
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
