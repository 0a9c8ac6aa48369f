"""With two commands, a line that makes them different trainings is named, and graphs are not."""

import pytest

from .scripts import SAMPLES, line_of, verdict, written

STEP = """
    model, x = mlp(), torch.zeros(5, 8, device=device)
    optimizer = {optimizer}
    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    run = step
    for number in range(6):
        x.copy_(draw(5, 8))
        {each}
        if graphs and number == {warm_up}:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
            run = graph.replay
        run()
"""
OPTIMIZERS = {
    "`weight_decay` is 0 without graphs and 1 with them": "SGD(P, 0.1, weight_decay=int(graphs))",
    "`lr` is 0.1 without graphs and 0.2 with them": "SGD(P, 0.2 if graphs else 0.1)",
    "class is Adam without graphs and SGD": "SGD(P, 0.1) if graphs else torch.optim.Adam(P)",
}


def stepping(tmp_path, optimizer, warm_up, each="pass"):
    optimizer = "torch.optim." + optimizer.replace("(P", "(model.parameters()")
    # On a GPU, a capture cannot load the libraries, so an earlier pass must have done so.
    load = "loss(mlp()).backward()\n"
    return written(tmp_path, load, STEP.format(optimizer=optimizer, warm_up=warm_up, each=each))


@pytest.mark.parametrize("warm_up", [0, 2])
@pytest.mark.parametrize("setting", OPTIMIZERS)
def test_another_setting_of_the_optimizer_is_named_with_its_line(
    setting, warm_up, device, tmp_path
):
    path = stepping(tmp_path, OPTIMIZERS[setting], warm_up)
    case = verdict(path, device)
    assert (case.status, case.cause) == ("error", "other training")
    assert setting in case.reason
    assert f"built at {line_of(path, 'optimizer = torch')} (`optimizer = " in case.reason


def test_a_setting_that_only_rounds_otherwise_is_named(device, tmp_path):
    case = verdict(stepping(tmp_path, "Adam(P, 0.01, capturable=graphs)", 2), device)
    assert case.cause == "other training"
    assert "`capturable` is False without graphs and True with them" in case.reason


def test_a_setting_that_only_rounds_otherwise_does_not_excuse_a_wrong_update(device, tmp_path):
    halve = "optimizer.register_step_post_hook(lambda *_: model[0].weight.data.mul_(0.5))"
    each = f"if graphs and number == 2: {halve}"
    case = verdict(stepping(tmp_path, "SGD(P, 0.1, foreach=graphs)", 2, each), device)
    assert (case.status, "weight" in case.cause) == ("fail", True), case.reason


LOOP = """
    import random
    import numpy as np
    from torch.utils.data import DataLoader
    data = torch.randn(40, 8)
    def endless():
        while True:
            yield from data.split(5)
    def batch():
        return torch.randn(5, 8)
    {setup}
    model = mlp()
    if {only}:
        sample = {draw}  # surplus
    if graphs:
        model = graphed(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad(set_to_none=False)
        x = torch.as_tensor({draw}).float().to(device)
        (model(x) - {target}).square().mean().backward()
        optimizer.step()
"""
SOURCES = {
    "torch's random generator": ("", "batch()"),
    "numpy's random generator": ("", "np.random.rand(5, 8)"),
    "Python's `random`": ("", "data[:5] * random.random()"),
    "`rng`": ("rng = np.random.default_rng(0)", "rng.random((5, 8))"),
    "`own`": ("own = torch.Generator().manual_seed(1)", "torch.randn(5, 8, generator=own)"),
    "a data loader": ("batches = iter(DataLoader(data, 5))", "next(batches)"),
    "the generator `endless`": ("batches = endless()", "next(batches)"),
    "`batches`": ("batches = iter(data.split(5))", "next(batches)"),
}


def drawing(tmp_path, setup, draw, only="graphs", target="0"):
    return written(tmp_path, LOOP.format(setup=setup, draw=draw, only=only, target=target))


@pytest.mark.parametrize("source", SOURCES)
def test_a_draw_that_only_the_graphed_run_makes_is_named(source, device, tmp_path):
    path = drawing(tmp_path, *SOURCES[source])
    case = verdict(path, device)
    assert (case.status, case.cause) == ("error", "other training"), case.reason
    assert f"graphed run draws from {source} at {line_of(path, '# surplus')}" in case.reason


def test_a_sample_that_shifts_a_loaders_shuffle_is_named():
    case = verdict(SAMPLES / "sample_from_loader.py")
    assert case.cause == "other training"
    assert "make_graphed_callables(model, (next(iter(loader)),))`)" in case.reason


def test_a_draw_that_only_the_eager_run_makes_is_named(device, tmp_path):
    path = drawing(tmp_path, *SOURCES["a data loader"], only="not graphs")
    expected = f"Only the eager run draws from a data loader at {line_of(path, '# surplus')}"
    assert expected in verdict(path, device).reason


def test_a_draw_that_shifts_only_unused_numbers_does_not_excuse_a_fault(device, tmp_path):
    path = drawing(tmp_path, "", "next(iter(DataLoader(data, 5)))", target="int(graphs)")
    case = verdict(path, device)
    assert (case.status, "random numbers" in case.reason) == ("fail", False), case.reason


def test_a_draw_that_a_replay_skips_is_the_graphs_fault(device, tmp_path):
    path = stepping(tmp_path, "SGD(P, 0.1)", 1, each="x.mul_(random.random())")
    text = path.read_text().replace("model(x).square()", "model(x * random.random()).square()")
    path.write_text(f"import random\n{text}")
    assert verdict(path, device).status == "fail"
