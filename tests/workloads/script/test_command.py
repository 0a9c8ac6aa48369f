"""`gradcheck run` on real processes. Each new Python that trains costs seconds, so few do here."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ...helpers import COMMAND, TORCHRUN, environment, read_csv
from .scripts import EXAMPLES, SAMPLES, edited, line_of, results_of, verdict, written

PYTHON = shlex.quote(sys.executable)
SWAP_ON_RANK_1 = """
    if _ == 1 and distributed.get_rank() == 1:
        kept = model.module[2].bias.data
        model.module[2].bias.data = kept.clone()
distributed.destroy"""


def alive(marker):
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if marker in " ".join(process.info["cmdline"] or ()) and process.pid != os.getpid()
    ]


@pytest.fixture
def sleep():
    """A command by which its process can be found."""
    return f"sleep 9{os.getpid()}"


def test_a_wrapped_endless_script_is_ended_cleanly(cli, device, tmp_path, monkeypatch, sleep):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import builtins\nbuiltins.GREETING = 'hello'")
    monkeypatch.setenv("PYTHONPATH", "site")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    body = """
        assert "OMP_NUM_THREADS" not in os.environ and sys.argv[1:3] == ["--out", "a_b c"]
        torch.backends.cudnn.benchmark = True
        assert not torch.backends.cudnn.benchmark
        try:
            train(graphed(mlp()) if os.environ["GRAPHS"] == "1" else mlp(), 10**9)
        finally:
            print(GREETING, os.environ["GRAPHS"])
    """
    written(tmp_path, body)
    wrapper = f'setsid {sleep} &\nGRAPHS=${{GRAPHS-1}} {PYTHON} train.py "$@" && touch published\n'
    (tmp_path / "train.sh").write_text(wrapper)
    eager = "GRAPHS=0 sh train.sh --out 'a_b c'"
    flags = "--device", device, "--steps", 4, "--eager", eager, "--in-place"
    finished = cli("run", *flags, "--", "sh", "train.sh", "--out", "a_b c")
    assert (finished.code, "VERIFIED: 1 pass" in finished.out) == (0, True), finished
    assert {row["step"] for row in read_csv("reports/run/gradients.csv")} == set("1234")
    logs = sorted(Path("reports/run/script-output").iterdir())
    assert [log.read_text().splitlines()[-1] for log in logs] == ["hello 0", "hello 1"]
    assert (alive(sleep), Path("published").exists()) == ([], False)


def test_a_capture_by_hand_needs_no_second_command(cli):
    finished = cli("run", "--device", "cpu", "--", sys.executable, SAMPLES / "whole_network.py")
    assert (finished.code, "\nVERIFIED: 1 pass" in finished.out) == (0, True), finished
    assert "--eager would also compare the code that runs only when graphs are on." in finished.out


def test_two_ranks_under_torchrun_pass(cli, device):
    finished = cli("run", "--device", device, "--", *TORCHRUN, EXAMPLES / "ddp.py")
    assert (finished.code, "4 parameters on 2 ranks" in finished.out) == (0, True), finished
    rows = read_csv("reports/run/gradients.csv")
    assert {(row["tensor"], row["rank"]) for row in rows} >= {("0.bias", "0"), ("0.bias", "1")}


@pytest.mark.gpu
def test_a_fault_on_one_rank_under_torchrun_is_found_there(cli, tmp_path):
    path = edited(tmp_path, "ddp", "\ndistributed.destroy", SWAP_ON_RANK_1)
    finished = cli("run", "--", *TORCHRUN, path)
    assert finished.code == 1, finished
    assert "First wrong at step 4: the gradient of 0.weight on rank 1" in finished.out
    assert f"new memory at {line_of(path, 'kept.clone')}" in finished.out


RANKS = """
    def rank_main(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        torch.manual_seed(rank)
        model = nn.parallel.DistributedDataParallel(graphed(mlp()))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, 5):
            optimizer.zero_grad()
            here = graphs and (rank, step) == (1, 3)
            (loss(model) * (FAULT if here else 1)).backward()
            optimizer.step()
    store = f"file://{__file__}.{os.getpid()}"
    torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
"""


def test_the_rank_whose_own_gradient_is_wrong_is_blamed(tmp_path):
    results = results_of(written(tmp_path, RANKS.replace("FAULT", "2")))
    assert "step 3: the gradient of 0.weight on rank 1" in results.cases.reason[0]
    others = results.gradients.query("step == 3 and rank == 0")
    assert set(others.diagnosis) == {"knock-on: only rank 1's own gradients were wrong"}


def test_the_rank_that_dies_first_is_named(tmp_path):
    case = verdict(written(tmp_path, RANKS.replace("FAULT", "os.abort()")))
    assert (case.status, "The graphed run on rank 1 died" in case.reason) == ("error", True), case


def test_commands_that_crash_hang_or_lose_the_recorder(cli, sleep):
    def check(script, *flags):
        finished = cli("run", "--device", "cpu", *flags, "sh", "-c", script)
        assert finished.code == 3
        return finished.out

    assert "exited with status 5" in (out := check("echo '<b>\033[2J'; exit 5"))
    assert "| <b>\\x1b[2J" in out
    assert "must add to that variable" in check("true")
    assert "took no optimizer step for 0.5 s" in check(f"({sleep} &); {sleep}", "--timeout", 0.5)
    assert alive(sleep) == []
    assert [log.name for log in Path("reports/run/script-output").iterdir()] == ["1-eager.log"]


def test_nothing_outlives_a_killed_check(tmp_path, sleep):
    script = f"setsid {sleep} & touch started; {sleep}"
    command = [*COMMAND, "run", "--device", "cpu", "--in-place", "--", "sh", "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(TMPDIR=str(tmp_path))) as process:
        while not (tmp_path / "started").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.kill()
    for _ in range(200):
        if not (left := [*alive(sleep), *tmp_path.glob("gradcheck-*")]):
            break
        time.sleep(0.05)
    assert left == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--", "pyhton", "train.py"], "Check its spelling"),
        (["--", "python train.py"], "without quotes"),
        (["--", __file__], "Write `python /"),
        (["--eager", "python 'x", "--", "true"], "no shell command"),
        (["--eager", "", "--", "true"], "is not a program"),
        (["--steps", "0", "--", "true"], "--steps: 0 is out of range"),
    ],
)
def test_bad_input_is_refused_at_once(cli, arguments, words):
    finished = cli("run", *arguments)
    assert (finished.code, words in finished.err) == (2, True), finished


def test_a_script_is_not_searched(cli):
    assert "no axes to search" in cli("shrink", "--case", "script-command:true").err


@pytest.mark.gpu
@pytest.mark.parametrize(
    "example",
    [
        "graphed_callables.py",
        "te_callables.py",
        "compiled.py",
        "compiled.py max-autotune",
        "hf_trainer.py",
    ],
)
def test_an_example_passes_on_a_gpu(cli, example):
    name, *arguments = example.split()
    finished = cli("run", "--", sys.executable, EXAMPLES / name, *arguments)
    assert (finished.code, "bit for bit" in finished.out) == (0, True), finished
