"""Each named cause leads to its line, and the fix that it advises makes the check pass."""

from typing import get_args

import pytest

from gradcheck_harness.core.failure import Mistake
from gradcheck_harness.workloads.script.advice import ADVICE

from .scripts import alone, line_of, results_of, written

START = """
    import copy
    fixed = "--fixed" in sys.argv
    model, x = mlp(nn.Tanh()), draw(5, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def backward(weight=1.0):
        optimizer.zero_grad()
        (weight * model(x).square().mean()).backward()
    def steps(count=4):
        for step in range(1, count + 1):
            x.copy_(draw(5, 8))
            yield step
            optimizer.step()
"""
# In each script, the line to look at is marked, and `fixed` applies the advice.
SCRIPTS = {
    "autocast cache": """
        with torch.autocast(device, torch.bfloat16, cache_enabled=not fixed):
            with torch.cuda.stream(side := torch.cuda.Stream()):
                torch.cuda.synchronize()
                backward()
            if graphs:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):  # here
                    backward()
        for step in steps():
            with torch.autocast(device, torch.bfloat16):
                graph.replay() if graphs else backward()
    """,
    "rebound weights": """
        graphed(model)
        kept = model[0].weight.data
        for step in steps():
            if step == 2 and fixed:
                with torch.no_grad(): model[0].weight.copy_(kept / 2)
            elif step == 2:
                model[0].weight.data = kept / 2  # here
            backward()
    """,
    "dropped gradient": """
        graph = graphs and capture(backward)
        for step in steps():
            optimizer.zero_grad(set_to_none=not fixed and step > 1)  # here
            graph.replay() if graphs else backward()
    """,
    "aliased gradient": """
        graphed(model)
        for parameter in model.parameters() if fixed else ():
            parameter.grad = torch.zeros_like(parameter)
        for step in steps():
            optimizer.zero_grad(set_to_none=not fixed)
            for microbatch in 1, 2: model(x * microbatch).sum().backward()  # here
    """,
    "sample without gradient": """
        sample = draw(5, 8).requires_grad_(fixed)
        torch.cuda.make_graphed_callables(model[2], (sample,))  # here
        for step in steps(): backward()
    """,
    "rebound input": """
        graph, kept = capture(backward), x
        for step in range(4):
            if fixed: x.copy_(draw(5, 8))
            else: x = draw(5, 8)  # here
            graph.replay()
            optimizer.step()
    """,
    "frozen hyperparameter": """
        rate = torch.tensor(0.1, device=device) if fixed else 0.1
        adam = torch.optim.Adam(model.parameters(), lr=rate, capturable=True)
        graph = capture(lambda: (backward(), adam.step()))
        for step in range(1, 5):
            x.copy_(draw(5, 8))
            graph.replay()
            if fixed: rate.fill_(0.05 / step)
            else: adam.param_groups[0]["lr"] = 0.05 / step  # here
    """,
    "captured without autocast": """
        with torch.autocast(device, torch.bfloat16, enabled=fixed, cache_enabled=False):
            torch.cuda.make_graphed_callables(model, (x.clone(),))  # here
        for step in steps():
            with torch.autocast(device, torch.bfloat16, cache_enabled=False):
                output = model(x)
            optimizer.zero_grad()
            output.float().square().mean().backward()
    """,
    "advanced buffer": """
        model[1] = nn.BatchNorm1d(8, affine=False, device=device)
        saved = copy.deepcopy(model.state_dict())
        torch.cuda.make_graphed_callables(model, (x.clone(),))  # here
        if fixed: model.load_state_dict(saved)
        for step in steps(): backward()
    """,
    "freed tensor": """
        model.register_buffer("scale", torch.ones(()))
        def work():
            learned = model(x * model.scale).square().mean()  # here
            optimizer.zero_grad()
            learned.backward()
            if fixed: model.scale.mul_(0.9)
            else: model.scale = model.scale * 0.9
        if graphs:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): work()
        for step in steps():
            graph.replay() if graphs else work()
    """,
    "repeated draw": """
        model[1] = nn.Dropout(0.5)
        for parameter in model.parameters(): parameter.grad = torch.zeros_like(parameter)
        if graphs:
            with torch.cuda.stream(side := torch.cuda.Stream()):
                torch.cuda.synchronize()
                model[::2](x).square().mean().backward()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):  # here
                model(x).square().mean().backward()
        for step in range(4):
            optimizer.zero_grad(set_to_none=False)
            with torch.random.fork_rng(enabled=graphs and not fixed):
                graph.replay() if graphs else model(x).square().mean().backward()
            optimizer.step()
    """,
    "overwritten output": """
        def encode():
            global features
            features = x.sin()
        graph = capture(encode)
        for step in steps():
            graph.replay()
            first = features.clone() if fixed else features
            x.copy_(draw(5, 8))
            graph.replay()
            optimizer.zero_grad()
            model(first + 2 * features).square().mean().backward()  # here
    """,
    "host draw": """
        level = torch.ones((), device=device)
        def work():
            weight = level if fixed else float(torch.rand(()))  # here
            backward(weight)
        graph = capture(work)
        for step in steps():
            if fixed: level.fill_(float(torch.rand(())))
            graph.replay()
    """,
    "frozen number": """
        beta = torch.ones((), device=device) if fixed else 1.0
        def work():
            optimizer.zero_grad()
            (model(x).square().mean() * beta).backward()  # here
        graph = capture(work)
        for step in steps():
            beta = beta.fill_(1 / step) if fixed else 1 / step
            graph.replay()
    """,
    "frozen branch": """
        def work(is_late=None):
            optimizer.zero_grad()
            output = model(x)
            if (step > 2 if is_late is None else is_late):
                output = output.tanh()  # here
            output.square().mean().backward()
        step = 0
        for parameter in model.parameters(): parameter.grad = torch.zeros_like(parameter)
        optimizer.zero_grad = lambda: [parameter.grad.zero_() for parameter in model.parameters()]
        if fixed: choices = [capture(lambda: work(False)), capture(lambda: work(True))]
        else: choices = 2 * [capture(work)]
        for step in steps(5):
            choices[step > 2].replay()
    """,
    "frozen mode": """
        model[1] = nn.BatchNorm1d(8, affine=False, device=device)
        model.train(not fixed)
        with torch.cuda.stream(side := torch.cuda.Stream()):
            torch.cuda.synchronize()
            backward()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):  # here
            backward()
        model.eval()
        for step in steps(): graph.replay()
    """,
    "captured scheduler": """
        rate = torch.tensor(0.1, device=device)
        adam = torch.optim.Adam(model.parameters(), lr=rate, capturable=True)
        schedule = torch.optim.lr_scheduler.StepLR(adam, step_size=4, gamma=0.5)
        def work():
            backward()
            adam.step()
            if not fixed: schedule.step()  # here
        graph = capture(work)
        for step in range(6):
            graph.replay()
            if fixed: schedule.step()
    """,
    "overwritten gradient": """
        with torch.cuda.stream(side := torch.cuda.Stream()):
            torch.cuda.synchronize()
            backward()
        optimizer.zero_grad(set_to_none=not fixed)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):  # here
            model(x).square().mean().backward()
        for step in steps():
            optimizer.zero_grad(set_to_none=False)
            graph.replay()
            x.copy_(draw(5, 8))
            graph.replay()
    """,
    "missing update": """
        extra = nn.Linear(8, 4).to(device)
        both = torch.optim.SGD([*model.parameters(), *extra.parameters()], lr=0.1)
        graph = None
        for step in range(1, 7):
            both.zero_grad(set_to_none=False)
            (loss(model) + (loss(extra) if step > 3 else 0)).backward()
            if graph is None or (fixed and step == 4):
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    both.step()  # here
            graph.replay()
    """,
    "no gradient": """
        front, hidden = model[0], None
        if fixed and graphs:
            torch.cuda.make_graphed_callables(front, (x.clone(),))
        elif graphs:
            with torch.no_grad(), torch.cuda.stream(side := torch.cuda.Stream()): front(x)
            with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):  # here
                hidden = front(x)
        for step in steps():
            if hidden is not None: graph.replay()
            optimizer.zero_grad()
            model[2](front(x) if hidden is None else hidden).square().mean().backward()
    """,
    "second forward": """
        graphed(model)
        for parameter in model.parameters(): parameter.grad = torch.zeros_like(parameter)
        for step in steps():
            optimizer.zero_grad(set_to_none=False)
            first = model(x)
            if fixed: first.square().sum().backward()
            second = model(-x)  # here
            (second if fixed else first * second).square().sum().backward()
    """,
    "captured unscale": """
        scaler = torch.amp.GradScaler(device, init_scale=4.0)
        def work():
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            if not fixed: scaler.unscale_(optimizer)  # here
        for step in range(1, 6):
            x.copy_(draw(5, 8))
            if step == 2:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()): work()
            graph.replay() if step > 1 else work()
            if fixed: scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    """,
    "other stream": """
        class Aside(nn.Module):
            def forward(self, x):
                signs = torch.zeros_like(x)
                stream = torch.cuda.current_stream() if fixed else torch.cuda.default_stream()
                with torch.cuda.stream(stream):
                    torch.sign(x.detach(), out=signs)  # here
                return x * signs
        model[1] = Aside()
        graphed(model)
        for step in steps(): backward()
    """,
    "missing wait": """
        def work():
            torch.cuda._sleep(500_000_000)
            backward()
        graph, side = capture(work), torch.cuda.Stream()
        for step in steps(3):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                graph.replay()  # here
            if fixed: torch.cuda.current_stream().wait_stream(side)
    """,
}
NEED_TWO_COMMANDS = (
    "autocast cache",
    "freed tensor",
    "dropped gradient",
    "repeated draw",
    "no gradient",
)
ONLY_ON = {"freed tensor": "cpu", "other stream": "cuda", "missing wait": "cuda"}
CAUSES = [
    pytest.param(cause, device, marks=[pytest.mark.gpu] if device == "cuda" else [])
    for cause in SCRIPTS
    for device in ("cpu", "cuda")
    if ONLY_ON.get(cause, device) == device
]


def test_every_named_cause_has_advice_and_a_script():
    assert set(get_args(Mistake)) == set(ADVICE) == set(SCRIPTS)


@pytest.mark.parametrize(("cause", "device"), CAUSES)
def test_a_cause_is_named_with_its_line_and_its_fix_works(cause, device, tmp_path):
    path = written(tmp_path, START, SCRIPTS[cause])
    check = results_of if cause in NEED_TWO_COMMANDS else alone
    [case] = check(path, device).cases.itertuples()
    expected = "fail", cause, line_of(path, "# here")
    assert (case.status, case.cause, case.location) == expected, case.reason
    assert f"Fix: {ADVICE[cause].fix.partition('{')[0]}" in case.reason
    check(path, device, ["--fixed"], strict=True).assert_verified()
