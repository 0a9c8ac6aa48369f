"""A run may start before it is due, and must then give the verdict that it would give alone."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from gradcheck_harness.process.command.methods import best_method
from gradcheck_harness.workloads.script.command import ScriptCommand

from ...helpers import COMMAND, environment, run

TRAIN = """
import sys, torch
model = weight = torch.nn.Linear(4, 2)
if "--eager" not in sys.argv:
    model = torch.cuda.make_graphed_callables(weight, (torch.zeros(3, 4),))
for step in range(3):
    gradients = torch.autograd.grad(model(torch.randn(3, 4)).sum(), list(weight.parameters()))
    with torch.no_grad():
        for parameter, gradient in zip(weight.parameters(), gradients):
            parameter -= gradient
"""
STAMPS = f"""
import os, socket, sys, time
os.environ["LATE_TOKEN"] = "hunter" + "-early"
print("started", time.time(), os.environ["LATE_TOKEN"])
assert not os.path.exists("marker")
open("marker", "w").close()
signal = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
if "--eager" not in sys.argv:
    signal.sendto(b"started", "\\0" + sys.argv[1])
else:
    signal.bind("\\0" + sys.argv[1])
import torch
print("loaded", time.time())
if "--eager" in sys.argv:
    signal.recv(7)
{TRAIN}
print("ended", time.time())
"""
HOLDS_A_SOCKET = f"""
import socket, sys
(only_one := socket.socket(socket.AF_UNIX)).bind("\\0" + sys.argv[1])
{TRAIN}
"""


@pytest.fixture
def overlay():
    if best_method() != "overlay":
        pytest.skip("runs overlap only under an overlay, which needs namespaces")


def test_the_next_run_imports_meanwhile_with_its_own_files_and_its_secrets_hidden(
    overlay, tmp_path
):
    (tmp_path / "train.py").write_text(STAMPS)
    with tempfile.TemporaryDirectory() as scratch:
        script = sys.executable, "train.py", Path(scratch).name
        eager = shlex.join([*script, "--eager"])
        command = *COMMAND, "run", "--device=cpu", "--timeout=60", "--eager", eager, *script
        finished = run(*command, cwd=tmp_path, env=environment(TMPDIR=scratch))
        assert list(Path(scratch).glob("gradcheck-*")) == []
    assert finished.code == 0, finished
    logs = sorted((tmp_path / "reports/run/script-output").iterdir())
    assert [log.name for log in logs] == ["1-eager.log", "2-graphed.log"]
    assert not any("hunter-early" in log.read_text() for log in logs)
    first, second = (
        {line.split()[0]: float(line.split()[1]) for line in log.read_text().splitlines()}
        for log in logs
    )
    assert first["started"] < second["started"] < first["ended"] < second["loaded"]


def test_a_script_that_cannot_start_twice_at_once_is_started_again_alone(overlay, cli):
    Path("train.py").write_text(HOLDS_A_SOCKET)
    finished = cli("run", "--device=cpu", sys.executable, "train.py", f"gradcheck-{os.getpid()}")
    assert finished.code == 0, finished


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("python train.py --lr 0.1", True),
        (shlex.join(["A=1", "/opt/bin/python3.12", "-m", "train", "a b"]), True),
        ("torchrun --nproc-per-node 2 train.py", True),
        ("bash train.sh", False),
        ("srun python train.py", False),
        ("python stop.py && python train.py", False),
        ("python 'train.py", False),
    ],
)
def test_only_a_plain_python_command_starts_early(text, expected):
    assert ScriptCommand(text, 0, {}, 0).is_plain_python == expected
