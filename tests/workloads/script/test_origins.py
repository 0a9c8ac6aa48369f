"""A failure leads to the line, the module and the operation at which the runs part."""

from pathlib import Path

import pytest

from benchmarks import origins
from gradcheck_harness import verify_training

from ...helpers import TORCHRUN, read_csv
from .scripts import SAMPLES, alone, line_of, results_of, written

# For each script: the first wrong tensor, the cause, a text of the line, and one of the evidence.
SAMPLE_ANSWERS = {
    "kl_anneal": (
        "5: the gradient of enc.weight",
        "frozen number",
        "beta * z",
        "given 0.3, the value at capture. Without graphs it is given 0.4. Fix: Keep `beta`",
    ),
    "adam_host_count": (
        "4: the updated 0.weight",
        "frozen number",
        "1 - 0.9 **",
        "`state['count']` was 3 at capture, and is now 4",
    ),
    "host_noise_level": (
        "4: the gradient of 0.weight",
        "host draw",
        "levels.sample()",
        "draws a random number on the host",
    ),
    "muon_plain_class": (
        "5: the updated 1.weight",
        "frozen number",
        "b.lerp_(",
        "`s.momentum` was 0.88 at capture, and is now 0.89",
    ),
    "late_gradient": (
        "6: the updated extra.weight (not updated",
        "missing update",
        ".step()",
        "lacks the update of extra.weight, extra.bias",
    ),
    "borrowed_observation": (
        "1: the gradient of 0.weight",
        "overwritten output",
        "before.clone()",
        "a later replay at borrowed_observation.py:",
    ),
    "unscaled_twice": (
        "13: the gradient of 0.weight (scaled",
        "captured unscale",
        "scaler.unscale_(",
        "which only the graphed run executes",
    ),
    "gan_d_twice": (
        "1: the gradient of D.0.weight",
        "second forward",
        "lossD = ",
        "before the backward pass of its first replay",
    ),
    "ema_frozen_decay": (
        "5: ema.0.weight",
        "frozen number",
        "_foreach_lerp_",
        "the value at capture",
    ),
    "logged_loss_eval": (
        "8: the value logged",
        "overwritten output",
        "torch.stack(losses)",
        "overwrit",
    ),
    "epoch_lr": (
        "51: the updated 0.weight",
        "frozen hyperparameter",
        "sched.step()",
        "`param_groups[0]['lr']` had at capture",
    ),
    "default_stream_kernel": (
        "1: the gradient of",
        "other stream",
        "torch.tanh(",
        "`tanh` ran on another stream",
    ),
    "unwaited_replay": (
        "",
        "missing wait",
        "graph.replay()",
        "waits for the GPU around each replay",
    ),
}
ONLY_ON = {
    "kl_anneal": "cpu",
    "epoch_lr": "cpu",
    "default_stream_kernel": "cuda",
    "unwaited_replay": "cuda",
}
ALSO_WITH_EAGER = ("borrowed_observation", "late_gradient")
SAMPLE_RUNS = [
    pytest.param(name, check, device, marks=[pytest.mark.gpu] if device == "cuda" else [])
    for name in SAMPLE_ANSWERS
    for device in ("cpu", "cuda")
    for check in (alone, results_of)
    if ONLY_ON.get(name, device) == device
    if check is alone or device == "cuda" or name in ALSO_WITH_EAGER
]


def text_at(folder, location):
    name, _, line = location.partition(":")
    return Path(folder, name).read_text().splitlines()[int(line) - 1]


@pytest.mark.parametrize(("name", "check", "device"), SAMPLE_RUNS)
def test_a_sample_leads_to_its_line(name, check, device):
    first, cause, line, evidence = SAMPLE_ANSWERS[name]
    steps = 6 if name in ("ema_frozen_decay", "muon_plain_class") else None  # That is quicker.
    [case] = check(SAMPLES / f"{name}.py", device, steps=steps).cases.itertuples()
    assert (case.status, case.cause) == ("fail", cause), case.reason
    assert case.reason.startswith(f"First wrong at step {first}"), case.reason
    assert line in text_at(SAMPLES, case.location), case.reason
    assert (evidence in case.reason, "unexplained" in case.reason) == (True, False), case.reason


@pytest.mark.parametrize("check", [alone, results_of])
def test_a_captured_forward_without_a_backward_leads_to_its_capture(check, device):
    [case] = check(SAMPLES / "forward_only.py", device).cases.itertuples()
    assert (case.status, case.cause) == ("fail", "no gradient"), case.reason
    assert "torch.cuda.graph(" in text_at(SAMPLES, case.location)


@pytest.mark.gpu
def test_a_pipeline_under_torchrun_leads_to_its_second_forward(cli):
    finished = cli("run", "--", *TORCHRUN, SAMPLES / "pipelining_gpipe.py")
    [row] = read_csv("reports/run/cases.csv")
    assert (row["cause"], "TE" in row["reason"]) == ("second forward", False), finished
    assert "s.block(h)" in text_at(SAMPLES, row["location"])


def test_in_a_pipeline_the_rank_of_the_origin_is_told_from_the_one_that_receives(tmp_path):
    """The pipeline first runs its stages on uninitialized memory, which must not be the origin."""
    body = f"""
        import runpy, socket, torch.distributed.pipelining
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = str(free.getsockname()[1])
        def rank_main(rank):
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            runpy.run_path({str(SAMPLES / "pipelining_gpipe.py")!r})
        torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
    """
    [case] = alone(written(tmp_path, body), steps=2).cases.itertuples()
    assert (case.cause, case.module) == ("second forward", "block.2"), case.reason
    assert "s.block(h)" in text_at(SAMPLES, case.location)
    assert "on rank 1. That module's forward pass is right" in case.reason
    assert ("then reach rank 0" in case.reason, "TE" in case.reason) == (True, False)


def test_a_function_gets_the_cause_and_the_line_that_its_script_gets():
    from ...data.scripts.aliased_gradient import train

    [function] = verify_training(train, device="cpu").cases.itertuples()
    [script] = alone(SAMPLES / "aliased_gradient.py").cases.itertuples()
    assert (function.cause, function.location) == (script.cause, script.location)
    assert (script.cause, "TE" in script.reason) == ("aliased gradient", False)


START = """
    model, x = mlp(nn.Tanh()), draw(5, 8)
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.1), 1
    def learn(output):
        optimizer.zero_grad()
        output.square().mean().backward()
    def loop(graph):
        global step
        for step in range(1, 5):
            x.copy_(draw(5, 8))
            graph.replay()
            optimizer.step()
"""
# For each kind of evidence: a script, its cause, its module, and a text of the answer.
EVIDENCE = {
    "an index": (
        """
        table = draw(6, 5, 8)
        def work():
            batch = table[step]  # here
            learn(model(batch + x))
        loop(capture(work))
        """,
        *(
            "frozen number",
            "",
            (
                "`select` is given 1, the value at capture. Without graphs it is given 2. Fix: "
                "Keep `step`"
            ),
        ),
    ),
    "a number in a backward pass": (
        """
        class Reversed(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            @staticmethod
            def backward(ctx, gradient):
                return gradient * -step  # here
        model[1].forward = Reversed.apply
        loop(capture(lambda: learn(model(x))))
        """,
        *("frozen number", "1", "the backward pass of the module 1 (Tanh), at `mul`"),
    ),
    "an operation that the graph adds": (
        """
        def work():
            output = model(x)
            if step < 3:
                output = output.sigmoid()  # here
            learn(output)
        loop(capture(work))
        """,
        *("frozen branch", "", "which only the graph executes"),
    ),
    "a module's attribute in a library": (
        """
        model[1] = nn.LeakyReLU(0.1)
        def work():
            learn(model(x))  # here
        graph, model[1].negative_slope = capture(work), 0.2
        loop(graph)
        """,
        *("frozen number", "1", "`leaky_relu` is given 0.1, the value at capture"),
    ),
    "a scheduler inside the capture": (
        """
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        def work():
            learn(model(x))
            optimizer.step()
            schedule.step()  # here
        graph = capture(work)
        for _ in range(4): graph.replay()
        """,
        *(
            "captured scheduler",
            "",
            "given -0.05, the value at capture. Without graphs it is given -0.025",
        ),
    ),
    "a tensor that a number replaces": (
        """
        adam = torch.optim.Adam(model.parameters(), torch.tensor(0.1).to(device), capturable=True)
        kept, graph = adam.param_groups[0]["lr"], capture(lambda: (learn(model(x)), adam.step()))
        for step in range(4):
            graph.replay()
            adam.param_groups[0]["lr"] = 0.05  # here
        """,
        *("frozen hyperparameter", "", "The runs first differ in the update"),
    ),
}


@pytest.mark.parametrize("name", EVIDENCE)
def test_the_evidence_is_reported_with_its_line(name, device, tmp_path):
    body, cause, module, text = EVIDENCE[name]
    [case] = alone(path := written(tmp_path, START, body), device).cases.itertuples()
    assert (case.status, text in case.reason) == ("fail", True), case.reason
    assert (case.cause, case.module) == (cause, module), case.reason
    assert case.location == line_of(path, "# here"), case.reason


@pytest.mark.parametrize(
    ("factor", "verb"),
    [
        ("1 if is_probed else step", "probes make the failure vanish"),
        ("step + is_probed / 2", "wrong values are different"),
    ],
)
def test_no_origin_is_claimed_for_a_failure_that_the_probes_disturb(factor, verb, tmp_path):
    body = f"""
        is_probed = hasattr(nn.Module._call_impl, "__wrapped__")
        graph = graphs and capture(lambda: learn(model(x)))
        for step in range(1, 4):
            graph.replay() if graphs else learn(model(x))
            if graphs and step > 1: model[0].weight.grad *= {factor}
            optimizer.step()
    """
    [case] = results_of(written(tmp_path, START, body)).cases.itertuples()
    assert (case.status, case.location, case.module) == ("fail", "", ""), case.reason
    assert f"No origin is claimed, because the {verb}" in case.reason
    assert "scaled by a constant factor of 2" in case.reason  # It is measured without the probes.


def test_a_script_that_probed_operations_disturb_is_stable_and_gets_its_module(tmp_path):
    body = """
        def forward(x):
            is_disturbed = torch._C._len_torch_dispatch_stack() and "--eager" in sys.argv
            return x * step * (2 if is_disturbed else 1)
        model[1].forward = forward
        graph = graphs and capture(lambda: learn(model(x)))
        for step in range(1, 4):
            graph.replay() if graphs else learn(model(x))
            optimizer.step()
    """
    [case] = results_of(written(tmp_path, START, body)).cases.itertuples()
    assert (case.status, case.module) == ("fail", "1"), case.reason
    assert "The module gets equal tensors in both runs, but returns other values" in case.reason


@pytest.mark.gpu
def test_compiled_code_is_probed_from_outside(tmp_path):
    body = """
        noise = draw(5, 8)
        fused = torch.compile(lambda x, noise: (x * noise).sin())
        def work():
            global noise
            learn(model(fused(x, noise)))  # here
        graph, kept = capture(work), noise
        noise = draw(5, 8)
        loop(graph)
    """
    [case] = alone(path := written(tmp_path, START, body), "cuda").cases.itertuples()
    assert (case.status, "in compiled code" in case.reason) == ("fail", True), case.reason
    assert (case.location, "reads another tensor" in case.reason) == (
        line_of(path, "fused = "),
        True,
    )


@pytest.mark.parametrize("seed", [2, 3])
def test_a_planted_fault_is_traced_to_its_module(seed, device):
    assert origins.is_traced(seed, True, device)


def test_the_probes_find_no_difference_in_a_healthy_model(device):
    assert origins.is_traced(2, False, device)
