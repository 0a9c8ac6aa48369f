"""The rules that `StackTrainer` promises, and on which the trial's defaults rely."""

from dataclasses import replace

import pytest

from gradcheck_harness.core.ids import parse_id
from gradcheck_harness.devices.cpu import CpuEngine
from gradcheck_harness.judge import compare
from gradcheck_harness.record.recorder import Request
from gradcheck_harness.workloads.stack.trainer import StackTrainer

from ...helpers import LAYERS, record

CASES = [
    "c2-m2-l1-hidden_size:16-seq_len:4-grads:main_grad-dropout:0.1",
    f"c1-m2-l2-model:{LAYERS}:Streams-hidden_size:16",
]


@pytest.fixture(params=CASES, ids=["stack", "own layer"])
def subject(request):
    case = parse_id(request.param)
    return StackTrainer(CpuEngine()), case


def digests(*arguments):
    recording = record(*arguments)
    return [recording.digests(step) for step in recording.steps]


def test_gradients_are_recorded_at_every_step(subject):
    workload, case = subject
    recording = record(workload, case)
    assert recording.steps == range(1, case.steps + 1)
    assert compare.why_worthless(recording) is None


def test_a_run_repeats_and_follows_its_seed_and_step(subject):
    workload, case = subject
    first = digests(workload, case)
    assert digests(workload, replace(case, seed=5)) != first
    assert digests(workload, case) == first
    assert first[1] != first[2]


@pytest.mark.parametrize("graphs", [False, True])
def test_fewer_steps_are_the_first_of_more(subject, graphs):
    workload, case = subject
    assert digests(workload, replace(case, steps=2), graphs) == digests(workload, case, graphs)[:2]


@pytest.mark.parametrize(
    ("graphs", "question"), [(False, "shares"), (True, "overwrites"), (True, "frees")]
)
def test_asking_changes_no_number(subject, graphs, question):
    asking = Request([2], question, [2])
    assert digests(*subject, graphs, asking) == digests(*subject, graphs, Request())


def test_the_eager_run_ignores_the_graph_source(subject):
    workload, case = subject
    assert digests(workload, replace(case, graph_source="1.13.0")) == digests(workload, case)


def test_a_healthy_graphed_run_is_equal_even_if_it_comes_first(subject):
    graphed, eager = record(*subject, True), record(*subject)
    assert list(compare.wrong_tensors(eager, graphed, 0)) == []


def test_replays_are_counted(subject):
    assert not any(remarks.replays for remarks in record(*subject).remarks)
    for remarks in record(*subject, True).remarks:
        assert (remarks.replays.total() > 0, remarks.unreplayed) == (True, {})


def test_shares_sum_to_their_gradient(subject):
    tensors = record(*subject, False, Request([2], "shares", [2])).whole(2)
    shares = {key: rows for key, rows in tensors.items() if key.role == "shares"}
    assert shares
    for key, rows in shares.items():
        assert rows.sum(0).allclose(tensors[key._replace(role="value")].flatten(), atol=1e-5)
