"""Everything that training produces is compared, and what cannot be is a gap."""

import json
import re

import pytest

from .scripts import SAMPLES, line_of, results_of, verdict, written

EQUAL = "The gradients and the trained weights are equal"
CAPTURED = f"""
    sys.path.insert(0, {str(SAMPLES)!r})
    from stepgraph import Graphed
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    def update(x):
        optimizer.zero_grad()
        (error := model(x).square().mean()).backward()
        optimizer.step()
        return error.detach()
"""


def gap_kinds(folder):
    return [gap["kind"] for gap in json.loads((folder / "run.json").read_text())["not_checked"]]


def test_a_warm_up_that_moves_batch_norms_statistics_fails_until_they_are_restored(tmp_path):
    case = verdict(SAMPLES / "bn_warmup.py", steps=4)
    assert (case.status, case.cause) == ("fail", "advanced buffer")
    assert ("step 1: 1.running_mean" in case.reason, EQUAL in case.reason) == (True, True)
    save, restore = re.findall(r"(?:Take|and call) `(.*?)`", case.reason)
    text = (SAMPLES / "bn_warmup.py").read_text()
    text = re.sub(r".*make_graphed_callables.*", rf"import copy\n{save}\n\g<0>\n{restore}", text)
    (path := tmp_path / "fixed.py").write_text(text)
    case = verdict(path)
    assert (case.status, "3 buffers (1.running_mean," in case.reason) == ("pass", True)


def test_an_ema_with_a_frozen_decay_fails(device):
    case = verdict(SAMPLES / "ema_frozen_decay.py", device, steps=8)
    assert (case.status, "step 5: ema.0.weight" in case.reason) == ("fail", True), case.reason
    assert EQUAL in case.reason


def test_logged_values_that_alias_a_graphs_output_fail(device):
    case = verdict(SAMPLES / "logged_loss_eval.py", device)
    assert (case.status, "the value logged at logged_loss_eval.py:" in case.reason) == (
        "fail",
        True,
    )
    assert ("with graphs against" in case.reason, EQUAL in case.reason) == (True, True), case.reason


def test_a_tolerance_holds_for_the_update_too():
    case = verdict(SAMPLES / "epoch_lr.py", steps=60, tolerance=1e-3)
    assert (case.status, case.cause) == ("fail", "frozen hyperparameter"), case.reason
    assert "step 51: the updated 0.weight (its update is scaled by 10" in case.reason


def test_a_scheduler_on_a_frozen_rate_is_a_gap_before_it_moves(tmp_path):
    results = results_of(SAMPLES / "epoch_lr.py", steps=20, out=tmp_path, strict=True)
    assert (results.exit_code, gap_kinds(tmp_path)) == (3, ["frozen schedule"])
    assert (tmp_path / "summary.md").read_text().startswith("# PARTLY VERIFIED")


def test_replays_that_repeat_a_draw_fail_until_the_generator_advances(tmp_path):
    modes = {"arguments": ["graphs"], "eager_arguments": ["eager"]}
    case = verdict(SAMPLES / "same_mask.py", **modes)
    assert (case.status, case.cause) == ("fail", "repeated draw"), case.reason
    text = (SAMPLES / "same_mask.py").read_text()
    (path := tmp_path / "fixed.py").write_text(re.sub(r"with torch.random.fork.*", "if 1:", text))
    assert verdict(path, **modes).status == "pass"


def test_a_graph_that_is_never_replayed_is_a_gap(tmp_path):
    results = results_of(SAMPLES / "never_replayed.py", out=tmp_path)
    assert (results.exit_code, gap_kinds(tmp_path)) == (0, ["idle graph"])


def test_an_unrelated_graph_proves_nothing(device, tmp_path):
    body = """
        x = draw(3)
        replay = capture(lambda: x * 2).replay if graphs else lambda: None
        train(MODEL, each=lambda _: replay())
    """
    case = verdict(written(tmp_path, body.replace("MODEL", "mlp()")), device)
    assert (case.cause, "Nothing was proved" in case.reason) == ("no replay", True), case.reason
    path = written(tmp_path, body.replace("MODEL", "graphed(mlp())"))
    assert verdict(path, device, out=tmp_path / "out").status == "pass"
    assert gap_kinds(tmp_path / "out") == ["unrelated graph"]


def test_a_graph_that_only_evaluates_counts_through_what_is_logged(device, tmp_path):
    body = """
        evaluate = Graphed(torch.no_grad()(lambda x: model(x).sum()), graphs, warmup=1)
        for step in range(5):
            update(draw(5, 8))
            print(evaluate(draw(5, 8)).item())
    """
    results_of(written(tmp_path, CAPTURED, body), device, strict=True).assert_verified()


PLAIN_EMA = """
    class Ema:
        def __init__(self): self.shadow = {n: p.clone() for n, p in model.state_dict().items()}
    ema = Ema()
    def step(x):
        update(x)
        for name, weight in model.named_parameters(): ema.shadow[name].lerp_(weight.detach(), RATE)
"""
TEACHER = """
    teacher = mlp().requires_grad_(False)
    def step(x):
        update(x)
        for own, weight in zip(teacher.parameters(), model.parameters()):
            own.lerp_(weight.detach(), RATE)
"""
RUNNING_SUM = """
    total = torch.zeros(3, device=device)
    def step(x): total.add_(update(x) * RATE)
"""
ON_THE_PARAMETER = """
    for weight in model.parameters(): weight.ema = weight.detach().clone()
    def step(x):
        update(x)
        for weight in model.parameters(): weight.ema.lerp_(weight.detach(), RATE)
"""
SAVED_IN_THE_OPTIMIZER = """
    def step(x):
        update(x)
        state = optimizer.state[model[0].bias]
        state.setdefault("average", torch.zeros(8, device=device)).add_(RATE)
"""


@pytest.mark.parametrize(
    ("setup", "name"),
    [
        (PLAIN_EMA, "ema.shadow['0.weight']"),
        (TEACHER, "teacher.0.weight"),
        (RUNNING_SUM, "total"),
        (RUNNING_SUM.replace("zeros(3", "zeros(()"), "total"),
        (ON_THE_PARAMETER, "weight.ema"),
        (SAVED_IN_THE_OPTIMIZER, "optimizer state average of 0.bias"),
    ],
    ids=["plain class", "teacher", "variable", "number", "attribute", "optimizer"],
)
def test_state_that_a_frozen_number_damages_fails_and_its_twin_passes(
    setup, name, device, tmp_path
):
    loop = "step = Graphed(step, graphs)\nfor n in range(1, 8): step(draw(5, 8))"
    case = verdict(written(tmp_path, CAPTURED, setup.replace("RATE", "1 / n"), loop), device)
    assert (case.status, f": {name} (" in case.reason) == ("fail", True), case.reason
    assert EQUAL in case.reason
    path = written(tmp_path, CAPTURED, setup.replace("RATE", "0.5"), loop)
    results_of(path, device, strict=True).assert_verified()


@pytest.mark.parametrize(
    "keep", ["kept.append(step(draw(5, 8)){})", "kept[:] = [step(draw(5, 8)){}]"]
)
def test_a_kept_output_of_a_graph_is_no_clean_pass(keep, device, tmp_path):
    body = f"""
        step, kept = Graphed(lambda x: (model(x).sum() * 2).detach(), graphs, warmup=1), []
        for n in range(6):
            {keep}
            print(step(draw(5, 8)).item())
            update(draw(5, 8))
    """
    for copy, gaps in ("", ["replaced tensors"]), (".clone()", []):
        case = verdict(written(tmp_path, CAPTURED, body.format(copy)), device, out=tmp_path / "out")
        assert (case.status, gap_kinds(tmp_path / "out")) == ("pass", gaps), case.reason


def test_damage_after_the_last_step_is_found(tmp_path):
    body = """
        def main():
            train(model := graphed(mlp()))
            model[0].bias.data += graphs
        main()
    """
    assert "step 4: the final 0.bias" in verdict(written(tmp_path, body)).reason


@pytest.mark.parametrize(
    "read",
    [
        "y.sum().item()",
        "f'{y.sum():.2f}'",
        "y.tolist()",
        "y.detach().cpu().numpy()",
        "str(y)",
        "bool(y[0, 0] > 1)",
    ],
)
def test_each_way_of_reading_a_value_is_compared(read, tmp_path):
    body = f"""
        def each(step):
            y = torch.ones(9, 9) * (1 + (graphs and step == 3))
            {read}
        train(graphed(mlp()), each=each)
    """
    case = verdict(path := written(tmp_path, body))
    assert f"step 3: the value logged at {line_of(path, read)}" in case.reason


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("torch.tensor(time.time_ns() % 10**9).item()", "unrepeatable values"),
        ("graphs and draw(0).sum().item()", "unpaired values"),
        ("torch.tensor(torch.nan).item()", "nan values"),
    ],
)
def test_a_logged_value_that_cannot_be_compared_is_a_gap_and_no_alarm(line, kind, tmp_path):
    path = written(tmp_path, f"train(graphed(mlp()), each=lambda _: {line})")
    case = verdict(path, out=tmp_path / "out")
    assert (case.status, gap_kinds(tmp_path / "out")) == ("pass", [kind]), case.reason
    assert line_of(path, line) in case.reason


def test_the_samples_of_a_graphed_callable_are_no_state(device, tmp_path):
    body = """
        samples = (torch.ones(8, 8, device=device, requires_grad=True),)
        double = torch.cuda.make_graphed_callables(lambda x: 2 * x, samples)
        model = mlp()
        model.forward = lambda x: model[1](x @ double(model[0].weight)) + model[0].bias.sum()
        train(model)
    """
    results_of(written(tmp_path, body), device, strict=True).assert_verified()


def test_few_replays_are_a_gap(tmp_path):
    results_of(written(tmp_path, "train(graphed(mlp()), 2)"), out=tmp_path / "out")
    assert gap_kinds(tmp_path / "out") == ["few replays"]


def test_a_plain_class_may_be_the_only_optimizer():
    case = verdict(SAMPLES / "plain_update.py")
    assert (case.status, "2 parameters over 5 steps" in case.reason) == ("pass", True), case.reason


BY_HAND = {
    "captured module": """
        model = mlp()
        def step(x):
            model.zero_grad()
            model(x).square().mean().backward()
            for p in model.parameters(): p.data -= RATE * p.grad
    """,
    "captured tensors": """
        w = draw(8, 2).requires_grad_()
        def step(x):
            [gradient] = torch.autograd.grad((x @ w).square().mean(), [w])
            w.data.sub_(gradient, alpha=RATE)
    """,
    "beside an optimizer": """
        model = mlp()
        optimizer = torch.optim.SGD(model[1].parameters(), lr=0.1)
        def step(x):
            model.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            for p in model[0].parameters(): p.data -= RATE * p.grad
    """,
}


@pytest.mark.parametrize("form", BY_HAND)
def test_updates_by_hand_are_compared(form, device, tmp_path):
    start = CAPTURED.partition("    model =")[0]
    loop = "step = Graphed(step, graphs)\nfor n in range(1, 8): step(draw(5, 8))"
    case = verdict(written(tmp_path, start, BY_HAND[form].replace("RATE", "0.1 / n"), loop), device)
    assert (case.status, "step 5: the updated" in case.reason) == ("fail", True), case.reason
    path = written(tmp_path, start, BY_HAND[form].replace("RATE", "0.1"), loop)
    results_of(path, device, strict=True).assert_verified()


def test_a_replaced_buffer_is_named_with_its_line(tmp_path):
    body = """
        class Counting(nn.Linear):
            def forward(self, x):
                self.calls = self.calls + 1
                return super().forward(x)
        model = Counting(8, 4)
        model.register_buffer("calls", torch.zeros(()))
        saved = model.calls.clone()
        x, optimizer = draw(5, 8), torch.optim.SGD(model.parameters(), lr=0.1)
        def work():
            optimizer.zero_grad()
            model(x).square().mean().backward()
        if graphs:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): work()
        for step in range(3):
            graph.replay() if graphs else work()
            optimizer.step()
    """
    case = verdict(path := written(tmp_path, body))
    assert (case.status, case.cause) == ("fail", "freed tensor"), case.reason
    assert ("calls`" in case.reason, line_of(path, "+ 1") in case.reason) == (True, True)
    fixed = body.replace("self.calls = self.calls + 1", "self.calls.copy_(self.calls + 1)")
    assert verdict(written(tmp_path, fixed)).status == "pass"


def test_torchs_graph_for_any_accelerator_is_watched(device, tmp_path):
    if not hasattr(pytest.importorskip("torch").accelerator, "Graph"):
        pytest.skip("this torch has no torch.accelerator.Graph")
    body = """
        x = draw(5, 8)
        update(x)
        if graphs:
            with torch.Stream(device), (graph := torch.accelerator.Graph()): update(x)
        for step in range(3):
            new = draw(5, 8)
            x.copy_(new) if graphs == FILLS or not graphs else None
            graph.replay() if graphs else update(x)
    """
    for fills, status in ("True", "pass"), ("False", "fail"):
        case = verdict(written(tmp_path, CAPTURED, body.replace("FILLS", fills)), device)
        assert case.status == status, case.reason


def test_a_script_that_asks_for_a_gpu_is_told_where(tmp_path):
    path = written(tmp_path, "train(graphed(mlp()) if torch.cuda.is_available() else mlp())")
    reason = verdict(path).reason
    assert ("`torch.cuda.is_available()` at" in reason, line_of(path, "if torch") in reason) == (
        1,
        1,
    )


# `history` gets memory that still holds a number which depends on `graphs`, as it may on a GPU.
PARTLY_WRITTEN = """
    earlier = [torch.full((256,), 1.0 + graphs, device=device) for _ in range(256)]
    del earlier[1::2]
    blocks = [torch.{make}(256, device=device)[32:-32] for _ in range(256)]
    history = max(blocks, key=lambda block: torch.equal(block, earlier[0][32:-32]))
    del blocks, earlier
    model = graphed(mlp()) if graphs else mlp()
    train(model, each=lambda step: history[step].fill_({value}))
"""


def test_memory_that_the_script_has_not_written_is_not_blamed_on_the_graphs(device, tmp_path):
    case = verdict(written(tmp_path, PARTLY_WRITTEN.format(make="empty", value="step")), device)
    assert case.status == "pass", case.reason
    assert "two eager runs differ there: history" in case.reason


def test_a_wrong_value_in_memory_that_is_initialized_still_fails(device, tmp_path):
    body = PARTLY_WRITTEN.format(make="zeros", value="step + graphs")
    case = verdict(written(tmp_path, body), device)
    assert (case.status, "history" in case.reason) == ("fail", True), case.reason
