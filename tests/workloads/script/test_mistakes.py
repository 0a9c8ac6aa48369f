"""The examples pass, and each usual mistake in them is found at its step, with its line."""

import pytest

from .scripts import EXAMPLES, alone, edited, line_of, results_of, verdict, written

STEP = "    optimizer.step()\n"
KEPT = "kept = [parameter.data for parameter in model.parameters()]\noptimizer = "
RATE = "rate = torch.tensor(1e-2, device=device)"

# The example, its edits, the cause, the first wrong step, and a text of the line to blame.
MISTAKES = {
    "input, late": (
        "captured_step",
        (
            "inputs.copy_(torch.randn_like(inputs))",
            "inputs = inputs.normal_() if step < 6 else torch.randn_like(inputs)",
            # A constant from inference mode has no version counter, which must not hide the cause.
            "graph = torch",
            "offset = torch.inference_mode()(torch.zeros)(8, device=device)\ngraph = torch",
            *("model(inputs)", "model(inputs) + offset"),
        ),
        *("rebound input", 6, "if step < 6"),
    ),
    "grad is None": (
        "captured_backward",
        ("\n" + STEP, "\n" + STEP + "    optimizer.zero_grad()  # again\n"),
        *("dropped gradient", 2, "# again"),
    ),
    "grad is None, two microbatches": (
        "graphed_callables",
        ("set_to_none=False", "set_to_none=True"),
        *("aliased gradient", 1, "zero_grad"),
    ),
    "learning rate": (
        "captured_step",
        (RATE, "rate = 1e-2"),
        *("frozen hyperparameter", 6, "schedule.step()"),
    ),
    "weights, whole step": (
        "captured_step",
        (
            "        schedule.step()\n",
            "        if step == 4:\n            model[2].bias.data = model[2].bias.data.clone()\n",
            *("optimizer = ", KEPT),
        ),
        *("rebound weights", 5, "bias.data ="),
    ),
}


@pytest.mark.parametrize("name", ["graphed_callables", "captured_backward", "captured_step"])
def test_an_example_passes_bit_for_bit(name, device):
    results = results_of(EXAMPLES / f"{name}.py", device)
    results.assert_verified()
    assert "bit for bit" in results.cases.reason[0]
    assert "seeded anew" not in results.cases.reason[0]
    rows = results.gradients.query("step == 6 and kind in ('param_grad', 'weight')")
    assert "Also compared: the optimizer's state" in results.cases.reason[0]
    names = ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert list(rows.tensor) == names * 2
    assert list(rows.kind) == ["param_grad"] * 4 + ["weight"] * 4


@pytest.mark.parametrize("name", MISTAKES)
def test_a_usual_mistake_is_named(name, device, tmp_path):
    example, edits, cause, step, line = MISTAKES[name]
    case = verdict(path := edited(tmp_path, example, *edits), device)
    assert (case.status, case.cause) == ("fail", cause), case.reason
    assert case.reason.startswith(f"First wrong at step {step}:")
    assert case.location == line_of(path, line)


def test_the_diagnoses_are_those_of_verify(tmp_path):
    example, edits, *_ = MISTAKES["grad is None, two microbatches"]
    case = verdict(edited(tmp_path, example, *edits), steps=1)
    assert "(lost microbatch 1 and counted microbatch 2 twice;" in case.reason


def test_the_captures_own_error_is_reported(device, tmp_path):
    path = written(tmp_path, "with torch.autocast(device, torch.bfloat16): train(graphed(mlp()))")
    case = verdict(path, device)
    assert (case.status, case.cause) == ("error", "graphed RuntimeError")
    assert "does not support the autocast caching" in case.reason


def test_a_harmless_rebinding_is_not_blamed(tmp_path):
    body = """
        class Scaled(nn.Linear):
            factor = 1.0
            def forward(self, x): return super().forward(x) * self.factor
        model, x = Scaled(8, 4), draw(5, 8)
        import typing
        class Odd(list):
            __iter__ = __getattr__ = None
        oddities = [typing.TypeVar("T"), Odd([1]), torch.eye(2).to_sparse(), {1: sys.stdout}]
        static, optimizer = x, torch.optim.SGD(model.parameters(), lr=0.1)
        def work():
            optimizer.zero_grad()
            model(static).square().mean().backward()
        replay = capture(work).replay if graphs else work
        for step in 1, 2, 3:
            x = draw(5, 8)
            static.copy_(x)
            model.factor = step
            replay()
            optimizer.step()
    """
    case = verdict(written(tmp_path, body), out=tmp_path)
    assert len(list(tmp_path.glob("script-output/*"))) == 5  # a sixth would mean the watch raised
    assert (case.cause, "step 2" in case.reason) == ("frozen number", True), case.reason


def test_replaying_outside_the_autocast_of_the_capture_is_right(device, tmp_path):
    body = """
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            model = graphed(mlp())
        train(model, steps=2)
    """
    assert verdict(written(tmp_path, body), device).status == "pass"


def test_a_graph_that_uses_a_freed_tensor_does_not_pass_by_luck(tmp_path):
    body = """
        model = mlp()
        model.table = torch.ones(5, 8)
        model.forward = lambda x: model[1](model[0](x * model.table))
        graphed(model).table = torch.ones(5, 8)
        train(model)
    """
    assert verdict(written(tmp_path, body)).cause == "freed memory"


def test_a_variable_that_loops_over_the_parameters_is_not_taken_for_a_rebound_one(tmp_path):
    body = """
        model = graphed(mlp(nn.Linear(8, 8)))
        for parameter in [model[0].weight, model[1].weight]:
            parameter.grad = None
        train(model, each=lambda step: loss(model).backward())
    """
    assert verdict(written(tmp_path, body)).cause == "aliased gradient"


def test_a_gradient_is_dropped_where_it_is_cleared_and_not_where_it_is_made_again(tmp_path):
    body = """
        model, replays = mlp(), {}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        inputs = {size: draw(size, 8) for size in (3, 5)}
        for size in 3, 5, 3, 5:
            if size not in replays:
                optimizer.zero_grad()  # the bug
                replays[size] = capture(lambda x=inputs[size]: model(x).sum().backward()).replay
            optimizer.zero_grad(set_to_none=False)
            replays[size]()
            optimizer.step()
    """
    [case] = alone(path := written(tmp_path, body)).cases.itertuples()
    assert (case.cause, line_of(path, "# the bug") in case.reason) == ("dropped gradient", True)
