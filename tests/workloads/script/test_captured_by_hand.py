"""Without --eager, a graph that is captured by hand is compared with its own Python, run again."""

import linecache

import pytest

from gradcheck_harness import verify_training

from .healthy_scripts import healthy_script
from .scripts import SAMPLES, SETUP, alone, line_of, written

START = """
    model, x = mlp(), draw(5, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    def cost(x): return model(x).square().mean()
    def steps(count=4):
        for step in range(count):
            x.copy_(draw(5, 8))
            yield step
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        cost(x).backward()
    torch.cuda.synchronize()
    optimizer.zero_grad()
"""
LOOP = """
    for step in steps():
        graph.replay()
        optimizer.step()
"""


def case_of(folder, device, *parts, **options):
    path = written(folder, START, *parts)
    results = alone(path, device, strict=True, **options)
    return path, results, next(results.cases.itertuples())


@pytest.mark.parametrize("seed", range(14))
def test_a_generated_healthy_script_passes_with_no_gap(seed, device, tmp_path):
    (path := tmp_path / "train.py").write_text(healthy_script(seed))
    alone(path, device, strict=True).assert_verified()


HEALTHY_SAMPLES = [
    "adam_host_count --fixed",
    "borrowed_observation --fixed",
    "capturable_flag --cudagraphs",
    "default_stream_kernel --fixed",
    "forward_only --fixed",
    "host_noise_level --fixed",
    "late_gradient --fixed",
    "sample_from_loader",
    "unwaited_replay --fixed",
    "whole_network",
]
ON_THE_CPU = ("capturable_flag", "sample_from_loader")


@pytest.mark.parametrize("command", HEALTHY_SAMPLES)
def test_a_healthy_sample_passes_bit_for_bit(command, device):
    name, *arguments = command.split()
    device = "cpu" if name in ON_THE_CPU else device
    results = alone(SAMPLES / f"{name}.py", device, arguments, strict=True)
    results.assert_verified()
    assert "bit for bit" in results.cases.reason[0]


HEALTHY = {
    "several statements on the line of the `with`": """
        with torch.cuda.graph(graph, stream=side): loss = cost(x); loss.backward()
    """
    + LOOP.replace("\n ", "\n     "),
    "layers that pass one variable on": """
        front = copy.deepcopy(mlp(nn.Linear(8, 8))[:2]).requires_grad_(False)
        with torch.cuda.stream(side): front(x)
        graphs, h = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], x
        for graph, layer in zip(graphs, front):
            with torch.cuda.graph(graph, stream=side): h = layer(h)
        for step in steps():
            for graph in graphs: graph.replay()
            optimizer.zero_grad()
            cost(h.clone()).backward()
            optimizer.step()
    """,
    "a graphed autograd function": """
        weights, backward = tuple(model.parameters()), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            out = model(x)
        incoming = torch.zeros_like(out)
        with torch.cuda.graph(backward, pool=graph.pool(), stream=side):
            gradients = torch.autograd.grad(out, weights, incoming)
        class Graphed(torch.autograd.Function):
            @staticmethod
            def forward(context, *_):
                graph.replay()
                return out.detach()
            @staticmethod
            def backward(context, gradient):
                incoming.copy_(gradient)
                backward.replay()
                return tuple(each.clone() for each in gradients)
        for step in steps():
            optimizer.zero_grad()
            Graphed.apply(*weights).square().mean().backward()
            optimizer.step()
    """,
    "graphs for training and for evaluation": """
        model.insert(1, nn.Dropout(0.5))
        evaluation = torch.cuda.CUDAGraph()
        with torch.autocast(device, torch.bfloat16), torch.cuda.graph(graph, stream=side):
            cost(x).backward()
        model.eval()
        with torch.no_grad(), torch.cuda.graph(evaluation, stream=side):
            score = cost(x)
        model.train()
        for step in steps():
            graph.replay()
            optimizer.step()
            evaluation.replay()
            print(score.item())
    """,
    "a graph for each batch size, with its own gradients": """
        def main():
            entries = {}
            for size in 2, 5:
                optimizer.zero_grad()
                graph, batch = torch.cuda.CUDAGraph(), draw(size, 8)
                with torch.cuda.graph(graph, stream=side):
                    (loss := cost(batch) * size).backward()
                entries[size] = graph, batch, loss.detach(), [p.grad for p in model.parameters()]
            for size in 2, 5, 2, 2, 5:
                batch = draw(size, 8)
                graph, static, loss, gradients = entries[size]
                static.copy_(batch)
                graph.replay()
                for p, gradient in zip(model.parameters(), gradients): p.grad = gradient
                optimizer.step()
                print(loss.item())
        main()
    """,
    "a block whose variables the loop uses too": """
        def backward(): (cost(x) / (i + 1)).backward()
        with torch.cuda.graph(graph, stream=side):
            for i in range(2): backward()
        for i in steps():
            graph.replay()
            optimizer.param_groups[0]["lr"] = 0.1 / (i + 1)
            optimizer.step()
    """,
    "a cache that the capture fills, warm-up replays, and draws on the host": """
        cache = {}
        def scale():
            if "scale" not in cache: cache["scale"] = torch.ones(8, device=device).cumsum(0)
            return cache["scale"] if random.random() >= 0 else None
        with torch.cuda.graph(graph, stream=side): cost(x * scale()).backward()
        for _ in range(3): graph.replay()
        for step in steps():
            x.mul_(random.random())
            graph.replay()
            optimizer.step()
    """,
    "a container that is locked after the capture, as tensordict's are": """
        class Table:
            _is_locked = False
            def put(self, value):
                assert not self._is_locked
                self.value = value
        table = Table()
        with torch.cuda.graph(graph, stream=side):
            table.put(cost(x))
            table.value.backward()
        table._is_locked = True
    """
    + LOOP.replace("\n ", "\n     "),
    "a parameter that is frozen on purpose, and one that is only averaged": """
        model[0].requires_grad_(False)
        model.unused = nn.Parameter(draw(3))
        optimizer.add_param_group({"params": [model.unused]})
        average = torch.zeros(3, device=device)
        with torch.cuda.graph(graph, stream=side):
            cost(x).backward()
            average.copy_(0.9 * average + 0.1 * model.unused.detach())
    """
    + LOOP.replace("\n ", "\n     "),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_passes(name, device, tmp_path):
    case_of(tmp_path, device, "import copy, random\n", HEALTHY[name])[1].assert_verified()


# The script, and a text of the verdict.
FAULTY = {
    "microbatches that overwrite each other": (
        """
        with torch.cuda.graph(graph, stream=side): cost(x).backward()
        for step in steps():
            for _ in steps(2): graph.replay()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        """,
        "First wrong at step 2: the gradient",
    ),
    "state that is assigned anew": (
        """
        class Memory: state = None
        memory, kept = Memory(), []
        memory.state = torch.zeros(5, 8, device=device)
        with torch.cuda.graph(graph, stream=side):
            memory.state = 0.5 * memory.state + x
            cost(memory.state).backward()
        """
        + LOOP.replace("\n ", "\n     "),
        "the gradient of",
    ),
    "momentum that the capture creates": (
        """
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        with torch.cuda.graph(graph, stream=side):
            cost(x).backward()
            optimizer.step()
        for step in steps(): graph.replay()
        """,
        "First wrong at step 2: the updated",
    ),
    "a number that changes between the captures of one line": (
        """
        for epoch in range(2):
            weight, graph = 1.0 + epoch, torch.cuda.CUDAGraph()
            optimizer.zero_grad()
            with torch.cuda.graph(graph, stream=side): (weight * cost(x)).backward()
            for step in steps(3):
                graph.replay()
                optimizer.step()
                weight += 0.1 * epoch
        """,
        "First wrong at step 5: the gradient",
    ),
    "graphs that write their gradients to different memory": (
        """
        graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
        for weight, graph in enumerate(graphs, 1):
            optimizer.zero_grad()
            with torch.cuda.graph(graph, stream=side): (weight * cost(x)).backward()
        for step in steps():
            graphs[step < 2].replay()
            optimizer.step()
        """,
        "First wrong at step 3: the gradient",
    ),
    "views of an output that a function collects": (
        """
        def main():
            with torch.cuda.graph(graph, stream=side): (loss := cost(x)).backward()
            losses = []
            for step in steps():
                graph.replay()  # overwrites
                optimizer.step()
                losses.append(loss.detach())
            print(torch.stack(losses).mean().item())
        main()
        """,
        "(`graph.replay()  # overwrites`).",
    ),
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_script_fails(name, device, tmp_path):
    body, text = FAULTY[name]
    *_, case = case_of(tmp_path, device, body)
    assert (case.status, text in case.reason) == ("fail", True), case.reason
    assert "run again in Python at each replay" in case.reason


UNCLEAR = {
    "starts from the value that `h` had": """
        h = start = draw(5, 8)
        with torch.cuda.graph(graph, stream=side):
            h = h + x
            cost(h).backward()
    """
    + LOOP.replace("\n ", "\n     "),
    "a replay overwrites `optimizer.param_groups[0]['params'][0].grad`": """
        with torch.cuda.graph(graph, stream=side): cost(x).backward()
        for step in steps():
            for _ in steps(2):
                graph.replay()
                norms = [parameter.grad.norm() for parameter in model.parameters()]
            optimizer.step()
    """,
    "draw the same numbers": """
        with torch.cuda.graph(graph, stream=side): cost(nn.functional.dropout(x)).backward()
        for step in steps():
            torch.manual_seed(0)
            graph.replay()
            optimizer.step()
    """,
}


@pytest.mark.parametrize("text", UNCLEAR)
def test_what_the_script_may_or_may_not_mean_is_a_gap(text, device, tmp_path):
    _, results, case = case_of(tmp_path, device, UNCLEAR[text])
    assert (case.status, results.exit_code) == ("pass", 3), case.reason
    assert text in case.reason


REFUSED = {
    "it has a `yield` on line": """
        @contextlib.contextmanager
        def capturing():
            with torch.cuda.graph(graph, stream=side):  # here
                yield
        with capturing(): cost(x).backward()
    """,
    "it has a `return` on line": """
        def make():
            with torch.cuda.graph(graph, stream=side):  # here
                return cost(x).backward()
        make()
    """,
    "it uses up the iterator `pairs`": """
        pairs = zip([1, 2], [x, x])
        def backward():
            for weight, batch in pairs: (weight * cost(batch)).backward()
        with torch.cuda.graph(graph, stream=side):  # here
            backward()
    """,
    "is in another function than the rest": """
        def begin():
            graph.capture_begin()
            x.mul_(2)
        with torch.cuda.stream(side):
            begin()  # here
            cost(x).backward()
            graph.capture_end()
    """,
    "its source is not available": """
        exec("with torch.cuda.graph(graph, stream=side):\\n    cost(x).backward()")
    """,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_block_that_cannot_run_again_is_refused_with_its_line(reason, device, tmp_path):
    path, _, case = case_of(tmp_path, device, "import contextlib\n", REFUSED[reason], LOOP)
    place = line_of(path, "# here") if "# here" in REFUSED[reason] else "<string>:1"
    assert (case.status, case.cause) == ("error", "usage"), case.reason
    assert case.reason.startswith(f"The code captured at {place} cannot be run again")
    assert reason in case.reason
    assert case.reason.endswith('--eager "COMMAND".')


def test_code_that_raises_only_when_it_runs_again_is_reported_with_its_line(device, tmp_path):
    body = """
        pending = [x]
        with torch.cuda.graph(graph, stream=side):
            cost(pending.pop()).backward()
    """
    path, results, case = case_of(tmp_path, device, body, LOOP)
    assert (case.cause, results.exit_code) == ("rerun raised", 3)
    assert f"raised IndexError at {line_of(path, 'pending.pop')} when it was run" in case.reason


def test_a_capture_that_fails_is_the_graphs_failure(device, tmp_path):
    *_, case = case_of(tmp_path, device, "with torch.cuda.graph(graph): x.view(3)\n", LOOP)
    assert case.cause == "graphed RuntimeError", case.reason


def test_a_notebooks_function_needs_no_argument(device):
    cell = SETUP + "def notebook():" + START + "    with torch.cuda.graph(graph, stream=side):"
    cell += "\n        cost(x).backward()" + LOOP
    name, variables = "<ipython-input-3-5f2a>", {"__name__": "__main__"}
    linecache.cache[name] = (len(cell), None, cell.splitlines(keepends=True), name)
    exec(compile(cell, name, "exec"), variables)
    variables["device"] = device
    results = verify_training(variables["notebook"], device=device, strict=True)
    results.assert_verified()
    assert f"the code captured at {name}:" in results.cases.reason[0]


def test_the_reference_frees_the_outputs_of_earlier_runs_at_once(tmp_path):
    body = """
        import gc, weakref
        with torch.cuda.graph(graph): (loss := cost(x)).backward()
        gc.disable()
        seen = []
        for step in steps(6):
            graph.replay()
            optimizer.step()
            seen.append(weakref.ref(loss))
        assert len({id(alive()) for alive in seen if alive() is not None}) == 1
    """
    case_of(tmp_path, "cpu", body)[1].assert_verified()


RANKS = """
    import tempfile, torch.distributed as dist
    import torch.distributed._functional_collectives as functional
    store, rank = f"file://{tempfile.mkdtemp()}/store", int(not (child := os.fork()))
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    model = mlp()
    torch.manual_seed(rank)
    x, optimizer = draw(5, 8), torch.optim.SGD(model.parameters(), lr=0.1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (loss := model(x).square().mean()).backward()
        total = functional.all_reduce(loss.detach(), "sum", dist.group.WORLD) + 0
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
    for step in range(4):
        x.copy_(draw(5, 8))
        graph.replay()
        print(total.item())
    if child: os.waitpid(child, 0)
"""


def test_emulated_graphs_hold_collectives(tmp_path):
    results = alone(written(tmp_path, RANKS), strict=True)
    results.assert_verified()
    assert "on 2 ranks over 4 steps, with 8 graph replays" in results.cases.reason[0]
