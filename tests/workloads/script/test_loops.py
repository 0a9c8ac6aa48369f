"""Loops as people write them: none raises a false alarm, and none hides a fault."""

import pytest
import torch

from .scripts import alone, line_of, results_of, verdict, written

SPOIL = """
def spoil(model, at):
    def each(step):
        if graphs and step == at: model[0].bias.grad *= 2
    return each
"""


def test_a_shifted_random_stream_is_no_fault_and_hides_none(device, tmp_path):
    body = SPOIL + "model = graphed(mlp(nn.Dropout(0.5)))\ntrain(model, each=spoil(model, {}))"
    case = verdict(written(tmp_path, body.format(0)), device)
    assert (case.status, "seeded anew at each step" in case.reason) == ("pass", True), case.reason
    case = verdict(written(tmp_path, body.format(3)), device)
    assert "step 3: the gradient of 0.bias (scaled by a constant factor of 2;" in case.reason


def test_a_warm_up_by_hand_may_draw_random_numbers(device, tmp_path):
    body = """
        model, x = mlp(nn.Dropout(0.5)), draw(5, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def work():
            optimizer.zero_grad()
            model(x).square().mean().backward()
        replay = capture(work).replay if graphs else work
        for step in range(3):
            x.copy_(draw(5, 8))
            replay()
            optimizer.step()
    """
    assert verdict(written(tmp_path, body), device).status == "pass"


WARM_UP = """
    model, x = mlp(), draw(5, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    class Step(nn.Module):
        def __init__(self): super().__init__(); self.inner = model
        def forward(self):
            self.inner(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    work = Step() if graphs else Step().forward
    if graphs:
        saved = {name: value.clone() for name, value in model.state_dict().items()}
        x.add_(1)
        work(); work = capture(work).replay
        if RESTORE: model.load_state_dict(saved)
    for step in range(4):
        x.copy_(draw(5, 8))
        work()
"""


def test_warm_up_steps_that_are_taken_back_are_left_out(device, tmp_path):
    case = verdict(written(tmp_path, WARM_UP.replace("RESTORE", "True")), device, steps=3)
    assert case.status == "pass", case.reason
    assert "over 3 steps" in case.reason
    assert "undoes 2 warm-up steps" in case.reason


def test_warm_up_steps_in_one_run_alone_are_not_blamed_on_graphs(tmp_path):
    case = verdict(written(tmp_path, WARM_UP.replace("RESTORE", "False")))
    assert (case.status, case.cause) == ("error", "other training")


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_may_skip_steps_but_only_the_same_ones(fused, device, tmp_path):
    body = f"""
        model, scaler = graphed(mlp()), torch.amp.GradScaler(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused={fused})
        for step in range(1, 6):
            optimizer.zero_grad()
            scaler.scale(loss(model) * (1e38 if OVERFLOWS else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    """
    case = verdict(written(tmp_path, body.replace("OVERFLOWS", "step == 2")), device)
    assert (case.status, "over 5 steps" in case.reason) == ("pass", True), case.reason
    if not fused:
        path = written(tmp_path, body.replace("OVERFLOWS", "step == 2 or graphs and step == 4"))
        assert "First wrong at step 4" in verdict(path, device).reason
        assert verdict(written(tmp_path, body.replace("OVERFLOWS", "1"))).cause == "no reference"


def test_optimizers_that_take_turns_share_a_step(tmp_path):
    body = """
        generator, critic = graphed(mlp()), graphed(mlp())
        optimizers = {m: torch.optim.Adam(m.parameters()) for m in (generator, critic)}
        for step in range(1, 9):
            for model, optimizer in optimizers.items():
                optimizer.zero_grad()
                (loss(model) * (1 + (graphs and step == 3 and model is critic))).backward()
                optimizer.step()
    """
    results = results_of(written(tmp_path, body), steps=4)
    assert "step 3: the gradient of critic.0.weight" in results.cases.reason[0]
    rows = results.gradients.query("kind == 'param_grad'")
    assert (rows.step.max(), rows.tensor.nunique()) == (4, 8)
    assert set(rows[rows.tensor.str.startswith("generator.")].status) == {"ok"}


def test_trainings_in_a_row_are_numbered_on(tmp_path):
    rows = results_of(written(tmp_path, "train(mlp(), 2); train(graphed(mlp()), 3)")).gradients
    assert rows.groupby("step").size().to_dict() == dict.fromkeys(range(1, 6), 8)


def test_the_gradients_of_a_closure_are_compared(tmp_path):
    body = """
        class Wrapped(torch.optim.SGD):
            def step(self, closure): return super().step(closure)
        torch.optim.SGD(mlp().parameters())
        model = graphed(mlp())
        optimizer = Wrapped(model.parameters(), lr=0)
        for step in range(1, 4):
            def closure():
                optimizer.zero_grad()
                (loss(model) * (1 + (graphs and step == 2))).backward()
            optimizer.step(closure=closure)
    """
    assert "First wrong at step 2: the gradient of" in verdict(written(tmp_path, body)).reason


def test_a_late_fault_is_measured_without_running_to_the_end_again(tmp_path):
    body = SPOIL + "model = graphed(mlp())\ntrain(model, 80, each=spoil(model, 50))\nprint('end')"
    results = results_of(written(tmp_path, body), out=tmp_path / "out")
    assert "step 50: the gradient of 0.bias (scaled by a constant" in results.cases.reason[0]
    assert results.cases.rel_error[0] >= 1
    logs = {log.name: log.read_text() for log in (tmp_path / "out/script-output").iterdir()}
    assert logs == {
        **dict.fromkeys(["1-eager.log", "2-graphed.log"], "end\n"),
        **dict.fromkeys(["3-second-eager.log", "4-graphed.log", "5-graphs-off.log"], ""),
    }


def test_a_tolerance_accepts_noise_and_no_more(tmp_path):
    body = """
        model = graphed(mlp())
        def each(step): model[0].bias.grad *= 1 + graphs * (1e-6 if step < 3 else 1)
        train(model, each=each)
    """
    path = written(tmp_path, body)
    assert "within the tolerance" in verdict(path, tolerance=1e-4, steps=2).reason
    assert "First wrong at step 3" in verdict(path, tolerance=1e-4).reason


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("torch.manual_seed(time.time_ns())", "start from different weights"),
        ("noise = __import__('numpy').random.default_rng; noise = noise.__call__()", "Seed every"),
        ("from numpy import random; noise = random.default_rng()", "does not repeat itself"),
    ],
)
def test_a_script_that_does_not_repeat_itself_is_told_what_to_seed(line, words, tmp_path):
    body = f"""
        import random as noise
        {line}
        model = graphed(mlp())
        train(model, 2, each=lambda _: model[0].bias.grad.mul_(noise.random()))
    """
    case = verdict(path := written(tmp_path, body))
    assert (case.status, words in case.reason) == ("unstable", True), case.reason
    assert (line_of(path, line) in case.reason) == (words != "Seed every")


def test_python_and_numpy_are_seeded(tmp_path):
    body = """
        import numpy, random
        model = graphed(mlp())
        train(model, each=lambda _: model[0].bias.grad.mul_(random.random() + numpy.random.rand()))
    """
    assert verdict(written(tmp_path, body)).status == "pass"


NO_GPU = "RuntimeError" if torch.version.cuda else "AssertionError"
RESUMES = """
    model, saved = mlp(), __file__ + ".pt"
    resumes = os.path.exists(saved)
    if resumes: model.load_state_dict(torch.load(saved))
    train(graphed(model), STEPS)
    torch.save(model.state_dict(), saved)
"""


@pytest.mark.parametrize(
    ("steps", "cause", "words"),
    [
        ("3", "other start", "after step 3, so it resumed"),
        ("0 if resumes else 3", "no step", "may have resumed"),
    ],
)
def test_a_script_that_resumes_is_inconclusive_only_in_place(steps, cause, words, tmp_path):
    path = written(tmp_path, RESUMES.replace("STEPS", steps))
    results_of(path).assert_verified()
    case = verdict(path, in_place=True)
    assert (case.cause, words in case.reason) == (cause, True), case.reason


@pytest.mark.parametrize(
    ("body", "cause", "words"),
    [
        ("torch.manual_seed(int(graphs)); train(graphed(mlp()))", "other start", "start alike"),
        ("train(graphed(mlp()), 4 - graphs)", "other steps", "4 optimizer steps eagerly and 3"),
        ("train(mlp())", "no replay", "replayed no graph"),
        ("model = mlp(); train(model); loss(graphed(model))", "no replay", "before its last"),
        ("loss(graphed(mlp())).backward()", "no step", "took no optimizer step"),
        ("capture(mlp().zero_grad)", "usage", "The eager run captures a graph at train.py:"),
        ("train(graphed(mlp())); assert not graphs, 'oh'", "graphed AssertionError", ": oh"),
        ("mlp().cuda()", "eager " + NO_GPU, "must keep its tensors on the CPU"),
        ("train(graphed(mlp())); sys.exit(7)", "crash", "eager run exited with status 7"),
        ("train(mlp(), each=lambda step: step > 2 and os.abort())", "crash", "SIGABRT"),
        ("train(graphed(mlp(nn.Threshold(9, float('nan')))))", "no reference", "not finite"),
    ],
)
def test_what_proves_nothing_is_inconclusive(body, cause, words, tmp_path):
    results = results_of(written(tmp_path, body))
    [case] = results.cases.itertuples()
    assert (results.exit_code, case.cause, words in case.reason) == (3, cause, True), case.reason


def test_a_hang_is_named_with_its_line_and_last_output(tmp_path):
    body = """
        def each(step):
            if step == 3: print("last words"); time.sleep(99)
        train(mlp(), each=each)
    """
    results = results_of(path := written(tmp_path, body), timeout=2)
    with pytest.raises(AssertionError, match=r"\| last words") as raised:
        results.assert_verified()
    assert f"hangs at {line_of(path, 'sleep')}" in str(raised.value)
    assert "after 2 steps" in str(raised.value)


def test_a_process_that_exits_at_once_is_recorded_whole(tmp_path):
    case = verdict(written(tmp_path, "train(graphed(mlp()), 13); os._exit(0)"))
    assert "over 13 steps" in case.reason


def test_a_loaders_workers_are_no_ranks(tmp_path):
    body = """
        batches = iter(torch.utils.data.DataLoader(range(9), shuffle=True, num_workers=1))
        model = graphed(mlp())
        train(model, 2)
        again = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
        train(model, 2, each=lambda _: model[0].bias.grad.mul_(next(batches) + next(again)))
    """
    assert "over 4 steps" in verdict(written(tmp_path, body)).reason


@pytest.mark.gpu
def test_large_tensors_are_digested_inside_a_graph(tmp_path):
    body = """
        model, x = mlp(nn.Linear(8, 1500), nn.Linear(1500, 1500), nn.Linear(1500, 8)), draw(5, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def work():
            optimizer.zero_grad()
            model(x).square().mean().backward()
        def step():
            work()
            optimizer.step()
        capture(work) if graphs else work()
        if graphs:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): step()
        for number in range(1, 5):
            if graphs and number == FAULT: model[2].weight.data[-1, -1] += 1
            graph.replay() if graphs else step()
    """
    case = verdict(written(tmp_path, body.replace("FAULT", "0")), "cuda")
    assert case.status == "pass", case.reason
    assert "step 3" in verdict(written(tmp_path, body.replace("FAULT", "3")), "cuda").reason


@pytest.mark.gpu
def test_operations_without_a_deterministic_kernel_or_with_a_slower_one_still_run(tmp_path):
    body = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.table = nn.Embedding(9, 8)
                self.register_buffer("index", torch.arange(5) % 3)
            def forward(self, x):
                x = (x * self.table(self.index) + self.table.weight[self.index]).tanh()
                x = x.gather(0, self.index[:, None].expand(5, 8)).index_add(0, self.index, x)
                x = x + x.index_select(0, self.index)
                return POOL
        train(graphed(Model().to(device)))
    """
    for pool in ("x", "nn.functional.adaptive_max_pool2d(x[None], (5, 4))"):
        case = verdict(written(tmp_path, body.replace("POOL", pool)), "cuda")
        assert case.status == "pass", case.reason
        assert ("no deterministic kernel" in case.reason) == (pool != "x")


@pytest.mark.gpu
def test_tensors_on_the_cpu_are_not_graphed_on_a_gpu(tmp_path):
    case = verdict(written(tmp_path, "device = 'cpu'; train(graphed(mlp()))"), "cuda")
    assert "pass --device cpu" in case.reason


@pytest.mark.gpu
def test_tes_order_is_followed_without_graphs(tmp_path):
    body = """
        import transformer_engine.pytorch as te
        layers = nn.ModuleList(te.Linear(16, 16) for _ in range(3))
        calls = te.make_graphed_callables(
            tuple(layers), tuple((torch.ones(8, 16).cuda().requires_grad_(),) for _ in range(6)),
            _order=[1, 2, -2, -1] * 2, _num_layers_per_chunk=[2, 1],
        )
        optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            for slots in (0, 1, 4), (2, 3, 5):
                x = draw(8, 16).requires_grad_()
                for slot in slots: x = calls[slot](x)
                x.square().mean().backward()
            optimizer.step()
    """
    case = verdict(written(tmp_path, body), "cuda")
    assert (case.status, case.replays) == ("pass", 36), case.reason


def test_a_graphed_callable_may_compute_in_the_layouts_of_its_samples(device, tmp_path):
    """The input is transposed, and `.sum()` passes back an expanded gradient."""
    body = """
        class Strided(nn.Linear):
            def forward(self, x):
                y = super().forward(x * x.stride(1))
                y.register_hook(lambda gradient: gradient * (1 + gradient.stride(1)))
                return y.clone()
        model = graphed(Strided(8, 4).to(device))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            model(draw(8, 5).T).sum().backward()
            optimizer.step()
    """
    alone(written(tmp_path, body), device, strict=True).assert_verified()


def test_an_emulated_graph_holds_a_conversion_that_is_made_in_inference_mode(tmp_path):
    body = """
        model, x = mlp(), draw(5, 8)
        with torch.inference_mode(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            rounded = x.to(torch.bfloat16).T.reshape(5, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            x.copy_(draw(5, 8))
            graph.replay()
            optimizer.zero_grad()
            model(rounded.float()).square().mean().backward()
            optimizer.step()
    """
    alone(written(tmp_path, body), strict=True).assert_verified()


def test_the_compiler_accepts_the_emulated_functions(tmp_path):
    body = """
        model, head = graphed(mlp()), torch.compile(torch.tanh, backend="eager")
        model.register_forward_hook(lambda module, given, output: head(output))
        train(model, steps=3)
    """
    alone(written(tmp_path, body), strict=True).assert_verified()
