"""The recorder leaves a script's other processes and tools alone, and tells its ranks apart."""

import shlex
import sys

import pytest

from gradcheck_harness.core.workload import make_case

from ...helpers import ROOT, unconfirmed
from .scripts import SAMPLES, results_of, written

HEALTHY = {
    "workers": """
        data = torch.utils.data.TensorDataset(torch.randn(10, 8))
        options = {"num_workers": 1, "pin_memory": device == "cuda", "shuffle": True}
        from torch.utils.data import DataLoader
        loaders = [DataLoader(data, 5, persistent_workers=p, **options) for p in (False, True)]
        model = graphed(mlp())
        optimizer = torch.optim.Adam(model.parameters())
        for loader in loaders * 2:
            for [x] in loader:
                optimizer.zero_grad()
                model(x.to(device)).square().mean().backward()
                optimizer.step()
    """,
    "pool": """
        import gc, multiprocessing
        def each(step):
            with multiprocessing.get_context("fork").Pool(1) as pool: pool.apply(gc.collect)
        train(graphed(mlp()), each=each)
    """,
    "profiler": """
        model = graphed(mlp())
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=2)
        save = lambda profile: profile.export_chrome_trace(__file__ + ".json")
        with torch.profiler.profile(schedule=schedule, on_trace_ready=save) as profile:
            train(model, each=lambda _: profile.step())
    """,
    "pickled model": """
        import copy, pickle
        model = graphed(mlp())
        optimizer = torch.optim.Adam(model.parameters())
        def each(step): pickle.loads(pickle.dumps([mlp(), copy.deepcopy(optimizer)]))
        train(model, optimizer=optimizer, each=each)
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_is_not_disturbed(name, device, tmp_path):
    results_of(written(tmp_path, HEALTHY[name]), device, strict=True).assert_verified()


@pytest.mark.parametrize("uses_gloo", [False, True])
def test_a_script_pauses_at_exit_only_if_gloo_has_threads(cli, tmp_path, uses_gloo):
    (tmp_path / "exits.py").write_text(
        "import time, torch, torch.distributed as dist\n"
        f"if {uses_gloo}:\n"
        "    dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)\n"
        "    dist.barrier()\n"
        "time.sleep = lambda seconds: print('paused')\n"
    )
    cli("run", "--device=cpu", sys.executable, "exits.py")
    output = (tmp_path / "reports/run/script-output/1-eager.log").read_text()
    assert ("paused" in output) == uses_gloo


SPAWNS = """
import multiprocessing, random
def draw():
    import torch
    print(random.random(), torch.rand(()).item(), flush=True)
if __name__ == "__main__":
    for _ in range(2):
        (child := multiprocessing.get_context("spawn").Process(target=draw)).start()
        child.join()
"""


def test_spawned_processes_get_seeds_of_their_own(cli, tmp_path):
    (tmp_path / "spawns.py").write_text(SPAWNS)
    cli("run", "--device=cpu", sys.executable, "spawns.py")
    draws = (tmp_path / "reports/run/script-output/1-eager.log").read_text().split()
    assert (len(draws), len(set(draws))) == (4, 4)


def test_spawned_ranks_without_an_all_reduce_fail():
    script = shlex.join([sys.executable, str(SAMPLES / "spawn_no_allreduce.py")])
    case = make_case({"command": f"{script} graphs", "eager_command": f"{script} eager"})
    [result] = unconfirmed([case])
    assert (result.status, result.wrong[0].step) == ("fail", 1), result.reason


def test_each_launchers_ranks_get_seeds_of_their_own(cli, tmp_path):
    variables = "SLURM_PROCID=0", "SLURM_PROCID=1", "OMPI_COMM_WORLD_RANK=2", "PMI_RANK=3"
    draw = f"{sys.executable} -c 'import random; print(random.random())'"
    cli("run", "--device=cpu", "sh", "-c", "; ".join(f"{v} {draw}" for v in variables * 2))
    draws = (tmp_path / "reports/run/script-output/1-eager.log").read_text().split()
    assert (len(set(draws)), draws[:4]) == (4, draws[4:])


@pytest.mark.parametrize(
    "command", [[sys.executable], [sys.executable, "-"], ["sh", "-c", f"{sys.executable} -"]]
)
def test_a_script_on_standard_input_is_named(cli, command):
    finished = cli("run", "--device=cpu", "--", *command)
    assert (finished.code in (2, 3), "standard input" in finished.out + finished.err) == (
        True,
        True,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "command",
    [
        "{samples}/loader_workers.py callables",
        "{samples}/loader_workers.py compile",
        "{samples}/lightning_trainer.py",
        "{samples}/compiled_optimizer.py",
        "-m torch.distributed.run --standalone --nproc-per-node=2 {samples}/fsdp2.py",
        "-m accelerate.commands.launch --num_processes=1 {examples}/hf_trainer.py",
    ],
)
def test_a_healthy_program_is_verified_on_a_gpu(cli, command):
    words = command.format(samples=SAMPLES, examples=ROOT / "examples/scripts").split()
    finished = cli("run", "--strict", "--", sys.executable, *words)
    assert (finished.code, "bit for bit" in finished.out) == (0, True), finished
