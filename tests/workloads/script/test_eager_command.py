"""With two commands, a line that makes them different trainings is named, and graphs are not."""

from textwrap import dedent, indent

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
    "`weight_decay` is 0 in the eager run and 1 in": "SGD(P, 0.1, weight_decay=int(graphs))",
    "`lr` is 0.1 in the eager run and 0.2 in": "SGD(P, 0.2 if graphs else 0.1)",
    "class is Adam in the eager run and SGD": "SGD(P, 0.1) if graphs else torch.optim.Adam(P)",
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
    assert "`capturable` is False in the eager run and True in" in case.reason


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


SCHEDULED = """
    model, x = mlp(), draw(5, 8)
    loss(model).backward()
    rate = torch.tensor(0.1, device=device) if {is_tensor} else 0.1
    optimizer = torch.optim.Adam(model.parameters(), rate, capturable={is_tensor})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, gamma={gamma})
    def backward():
        optimizer.zero_grad(set_to_none=False)
        model(x).square().mean().backward()
        {captured}
    run = backward
    for number in range(7):
        x.copy_(draw(5, 8))
        if graphs and number == 1:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                backward()
            run = graph.replay
        run()
        {outside}
"""
OTHER_GAMMA, BOTH_STEP = "0.9 if graphs else 0.5", "optimizer.step(); scheduler.step()"
BY_HAND = "optimizer.param_groups[0]['lr'].fill_(0.09 if graphs else 0.05)"
# The scheduler's factor, the captured and the other statements, and the graphed run's rate.
SCHEDULES = {
    "another factor": (OTHER_GAMMA, "pass", BOTH_STEP, "0.09"),
    "a factor that is nearly the same": ("0.5 + 1e-6 * graphs", "pass", BOTH_STEP, "0.0500001"),
    "no schedule": ("0.5", "pass", "optimizer.step(); graphs or scheduler.step()", "0.1"),
    "a captured update": (OTHER_GAMMA, "optimizer.step()", "scheduler.step()", "0.09"),
    "a logged rate": (OTHER_GAMMA, "optimizer.step()", "scheduler.step(); print(rate)", "0.09"),
    "a rate that is set by hand": ("1", "optimizer.step()", f"number < 3 or {BY_HAND}", "0.09"),
}


def scheduled(tmp_path, gamma, captured, outside):
    text = SCHEDULED.format(
        gamma=gamma, captured=captured, outside=outside, is_tensor=captured != "pass"
    )
    return written(tmp_path, text)


@pytest.mark.parametrize("name", SCHEDULES)
def test_another_schedule_is_named_with_the_line_that_applies_it(name, device, tmp_path):
    *parts, rate = SCHEDULES[name]
    path = scheduled(tmp_path, *parts)
    case = verdict(path, device)
    assert (case.status, case.cause) == ("error", "other training"), case.reason
    assert f"the change at {line_of(path, parts[-1])} (`{parts[-1]}`)" in case.reason
    assert f"`lr` is 0.05 in the eager run and {rate} in" in case.reason
    assert f"the StepLR at {line_of(path, 'StepLR')}" in case.reason


def test_a_schedule_that_is_frozen_in_the_graph_is_the_graphs_fault(device, tmp_path):
    case = verdict(scheduled(tmp_path, "0.5", BOTH_STEP, "pass"), device)
    assert (case.status, "replays are right" in case.reason) == ("fail", False), case.reason


# Loaders that keep their own position, by the name of that position.
POSITIONS = {
    "Loader.position": """
        class Loader:
            def __init__(self): self.position = 0
            def take(self):
                start = self.position
                self.position = start + 5
                return data[start : self.position] + 0.01 * torch.randn(5, 8)
        take = Loader().take
    """,
    "index": """
        index = 0
        def take():
            global index
            index += 1
            return data.split(5)[index]
    """,
    "state['taken']": """
        state = {"taken": 0}
        def take():
            batch, state["taken"] = data.split(5)[state["taken"]], state["taken"] + 1
            return batch
    """,
    "row": """
        def make_loader(row=0):
            def take():
                nonlocal row
                batch = data[row : row + 5]
                row = (row + 5) % len(data)
                return batch
            return take
        take = make_loader()
    """,
}


@pytest.mark.parametrize("counter", POSITIONS)
def test_a_position_that_only_one_run_advances_is_named(counter, device, tmp_path):
    path = drawing(tmp_path, indent(dedent(POSITIONS[counter]), "    "), "take()")
    case = verdict(path, device)
    assert (case.status, case.cause) == ("error", "other training"), case.reason
    assert f"graphed run advances `{counter}` at {line_of(path, '# surplus')}" in case.reason


@pytest.mark.parametrize("scope", ["if True:", "@(lambda main: main())\n    def main():"])
def test_a_position_in_the_loops_own_variable_is_named(scope, device, tmp_path):
    body = f"""
    {scope}
        data, model, row = draw(40, 8), mlp(), 0
        if graphs:
            model = torch.cuda.make_graphed_callables(model, (data[:5].clone(),))
            row += 5  # surplus
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(3):
            optimizer.zero_grad(set_to_none=False)
            model(data[row : row + 5]).square().mean().backward()
            row += 5
            optimizer.step()
    """
    path = written(tmp_path, body)
    assert f"advances `row` at {line_of(path, '# surplus')}" in verdict(path, device).reason


@pytest.mark.parametrize(
    "setup", [POSITIONS["index"], "take = iter(endless()).__next__"], ids=["index", "iterator"]
)
def test_a_surplus_line_is_told_from_a_later_line_with_the_same_text(setup, device, tmp_path):
    path = drawing(tmp_path, indent(dedent(f"\n{setup}"), "    "), "take()")
    text = path.read_text().replace("sample = take()  # surplus", "b = take()")
    path.write_text(text.replace("x = torch.as_tensor(take())", "b = take()\n    x = b"))
    line = path.read_text().splitlines().index("    b = take()") + 1
    assert f"at train.py:{line} (`b = take()`)" in verdict(path, device).reason


OWN_CONTEXT = """\
import contextlib
@contextlib.contextmanager
def capturing(graph):
    with torch.cuda.graph(graph):
        yield
"""


def not_rerunnable(path):
    """Make a script capture through a generator, so that its graphs cannot be turned off."""
    text = path.read_text().replace("with torch.cuda.graph(", "with capturing(")
    path.write_text(OWN_CONTEXT + text)
    return path


@pytest.mark.parametrize("name", ["no schedule", "a logged rate", "a rate that is set by hand"])
def test_another_schedule_is_named_if_the_graphs_cannot_be_turned_off(name, device, tmp_path):
    *parts, rate = SCHEDULES[name]
    path = not_rerunnable(scheduled(tmp_path, *parts))
    case = verdict(path, device)
    assert (case.status, case.cause) == ("error", "other training"), case.reason
    assert f"the change at {line_of(path, parts[-1])} (`{parts[-1]}`)" in case.reason
    assert f"`lr` is 0.05 in the eager run and {rate} in" in case.reason


@pytest.mark.parametrize(
    "edit",
    [
        ("StepLR(optimizer, 4,", "StepLR(optimizer, 4 + graphs,"),
        (
            "scheduler = torch",
            "scheduler = graphs or torch",
            "scheduler.s",
            "graphs or scheduler.s",
        ),
    ],
    ids=["a later decay", "no scheduler"],
)
def test_a_captured_update_may_follow_a_schedule_that_changes_nothing_yet(edit, device, tmp_path):
    path = not_rerunnable(scheduled(tmp_path, "0.5", "optimizer.step()", "scheduler.step()"))
    for old, new in zip(edit[::2], edit[1::2], strict=True):
        path.write_text(path.read_text().replace(old, new))
    case = verdict(path, device)
    assert (case.status, case.cause) == ("error", "other training"), case.reason
    assert "`lr` is 0.05 in the eager run and 0.1 in" in case.reason


@pytest.mark.parametrize("captured", [BOTH_STEP, "optimizer.step(); number < 3 or rate.mul_(0.5)"])
def test_a_frozen_schedule_fails_if_the_graphs_cannot_be_turned_off(captured, device, tmp_path):
    path = not_rerunnable(scheduled(tmp_path, "0.5", captured, "pass"))
    case = verdict(path, device)
    assert case.status == "fail", case.reason
    assert f"only the eager run makes, at {line_of(path, captured)}" in case.reason


def test_a_position_is_named_if_the_graphs_cannot_be_turned_off(device, tmp_path):
    path = stepping(tmp_path, "SGD(P, 0.1)", 1, each="if graphs and number == 1: row += 5")
    text = path.read_text().replace("run = step", "run, data, row = step, draw(40, 8), 0")
    path.write_text(text.replace("x.copy_(draw(5, 8))", "x.copy_(data[row : row + 5]); row += 5"))
    case = verdict(not_rerunnable(path), device)
    assert (case.status, case.cause) == ("error", "other training"), case.reason
    assert f"advances `row` at {line_of(path, 'number == 1: row')}" in case.reason
    assert "leave out --eager" not in case.reason


def test_a_position_that_is_set_from_outside_its_loader_is_named(device, tmp_path):
    setup = POSITIONS["Loader.position"].replace("= Loader().take", "= (loader := Loader()).take")
    path = drawing(tmp_path, indent(dedent(setup), "    "), "take()")
    path.write_text(path.read_text().replace("sample = take()", "loader.position = 10"))
    reason = verdict(path, device).reason
    assert f"advances `Loader.position` at {line_of(path, '# surplus')}" in reason
    assert "Or leave out --eager" in reason


def test_a_counter_that_the_data_does_not_depend_on_excuses_nothing(device, tmp_path):
    setup = "calls = [0]\n    def take():\n        calls[0] += 1\n        return data[:5]"
    case = verdict(drawing(tmp_path, setup, "take()", target="int(graphs)"), device)
    assert case.status == "fail", case.reason
    assert "The replays are right" in case.reason


@pytest.mark.parametrize("can_rerun", [True, False])
def test_a_counter_that_is_frozen_in_the_graph_is_the_graphs_fault(can_rerun, device, tmp_path):
    body = """
        model, data, row = mlp(), draw(40, 8), 0
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def backward():
            global row
            optimizer.zero_grad(set_to_none=False)
            model(data[row : row + 5]).square().mean().backward()
            row += 5
        run = capture(backward).replay if graphs else backward
        row = 0
        for step in range(4):
            run()
            optimizer.step()
    """
    path = written(tmp_path, body)
    case = verdict(path if can_rerun else not_rerunnable(path), device)
    assert ("could not be repeated" in case.reason) != can_rerun
    assert (case.status, "replays are right" in case.reason) == ("fail", False), case.reason
