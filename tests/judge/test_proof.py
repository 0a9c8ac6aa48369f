"""A pass needs proof, and a cause needs evidence."""

import pytest

from gradcheck_harness import verify_case
from gradcheck_harness.report.journal import Journal

from ..helpers import LAYERS, SMALL, edited, planted, wrapped

DELAYED = "c1-m1-l1-order:F1B1W1-bias:false-grads:main_grad"
EAGER_BACKWARD = """
class Half(torch.autograd.Function):
    @staticmethod
    def forward(ctx, graphed, module, hidden):
        ctx.module, ctx.hidden = module, hidden.detach().requires_grad_()
        return graphed(hidden).clone()

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            type(ctx.module).forward(ctx.module, ctx.hidden).backward(gradient)
        return None, None, ctx.hidden.grad

graphs = [functools.partial(Half.apply, *pair) for pair in zip(graphs, modules)]
"""


def check(source, case="c1-m1-l2", device="cpu", **axes):
    results = verify_case(case, graph_source=source, device=device, **SMALL | axes)
    return next(results.cases.itertuples())


def test_a_pass_counts_its_replays(device, tmp_path):
    assert check("installed", "c1-m2-l2", device, out=tmp_path).replays == 24
    assert next(Journal(tmp_path / "journal.jsonl").results()).replays == {
        f"chunk1.layer{layer} {direction}": 6
        for direction in ("forward", "backward")
        for layer in (1, 2)
    }


@pytest.mark.parametrize(
    ("case", "code", "words"),
    [
        ("c1-m2-l2-schedule:shared", {"before": "return modules"}, "nothing was replayed"),
        (
            "c1-m1-l2",
            {"after": "graphs = graphs[0], modules[1]"},
            "chunk1.layer2 forward ran without a graph in 3 calls",
        ),
        (
            "c1-m2-l1",
            {"after": "graphs = graphs[0], modules[0]"},
            "chunk1.layer1 forward ran without a graph in 3 calls",
        ),
        ("c1-m1-l2", {"after": EAGER_BACKWARD}, "backward ran without a graph in 3 calls"),
    ],
    ids=["all", "one layer", "one microbatch", "one direction"],
)
def test_what_is_not_replayed_is_an_error(tmp_path, device, case, code, words):
    row = check(wrapped(tmp_path, **code), case, device)
    assert (row.status, row.cause, words in row.reason) == ("error", "no replay", True), row.reason


def test_a_wrong_gradient_of_a_keyword_fails(tmp_path):
    detach = """
    def call(graph, hidden, gain):
        return graph(hidden, gain=gain.view_as(gain) * 2 - gain.detach())
    graphs = [functools.partial(call, graph) for graph in graphs]
    """
    row = check(wrapped(tmp_path, after=detach), model="tests.data.kinds:TrainableKeyword")
    assert (row.status, row.cause, "gain" in row.reason) == ("fail", "input_grad scaled", True)


def test_features_are_not_found_by_the_spelling_of_a_file(tmp_path):
    assert check(edited(tmp_path, "0.5", "(1/2)"), DELAYED).status == "pass"
    mention = edited(tmp_path, "import torch\n", "import torch  # backward_dw 0.5\n", "2.7.0")
    assert check(mention, DELAYED).status == "skipped"


def test_a_dropped_keyword_is_not_blamed_on_the_layer(tmp_path):
    (model := tmp_path / "optional.py").write_text(
        "from tests.data.kinds import TrainableKeyword\n"
        "class Layer(TrainableKeyword):\n"
        "    def forward(self, hidden, gain=None):\n"
        "        return self.proj(hidden) if gain is None else self.proj(hidden) * gain\n"
    )
    source = wrapped(
        tmp_path,
        before="del options['sample_kwargs']",
        after="graphs = [lambda hidden, g=g, **_: g(hidden) for g in graphs]",
    )
    row = check(source, model=f"{model}:Layer")
    assert (row.status, "Python" in row.cause + row.reason) == ("fail", False), row.reason
    assert "Python" in check("installed", model=f"{LAYERS}:PythonCounter").cause


@pytest.mark.parametrize("factor", ["1.0002", "0.99997"])
def test_a_factor_near_1_has_enough_digits(tmp_path, factor):
    row = check(planted(tmp_path, f"if last: p.grad *= {factor}"))
    assert f"a constant factor of {factor};" in row.reason


@pytest.mark.parametrize(
    ("code", "cause", "words"),
    [
        ("torch.cuda.memory_stats()", "emulation gap", "cannot emulate torch.cuda.memory_stats"),
        ("torch.cuda.CUDAGraph().debug_dump('x')", "emulation gap", "CUDAGraph.debug_dump"),
        ("from .new import helper; helper()", "emulation gap", "cannot emulate TE's helper"),
        ("torch.cuda.no_such_thing()", "graphed AttributeError", "no_such_thing"),
    ],
)
def test_a_gap_in_the_stand_ins_is_named_as_ours(tmp_path, code, cause, words):
    row = check(wrapped(tmp_path, before=code))
    assert (row.status, row.cause, words in row.reason) == ("error", cause, True), row.reason


def test_streams_events_and_newer_arguments_of_torch_are_emulated(tmp_path):
    code = """
    event, stream = torch.cuda.Event(external=True), torch.cuda.Stream(priority=-1)
    torch.cuda.CUDAGraph(keep_graph=False, num_rng_states=2)
    event.record(stream)
    torch.cuda.current_stream().wait_event(event)
    assert not torch.cuda.is_current_stream_capturing()
    torch.cuda.set_rng_state(torch.cuda.get_rng_state())
    """
    assert check(wrapped(tmp_path, before=code)).status == "pass"
