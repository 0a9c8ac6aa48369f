"""A check changes none of the user's files, on machines that allow more or less."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ...helpers import COMMAND, environment, run
from .scripts import SAMPLES, results_of, written

NO_NAMESPACES = (
    'echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --bounding-set=-sys_admin "$@"'
)
DOCKER = ("unshare", "-Ur", "sh", "-c", NO_NAMESPACES, "sh", "--inh-caps=-sys_admin")
# It makes the call that installs a filter fail, as a sandbox without seccomp does.
NO_SECCOMP = """
import ctypes, os, platform, struct, sys
number = {"x86_64": 317, "aarch64": 277}[platform.machine()]
steps = (0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50000 | 38), (6, 0, 0, 0x7FFF0000)
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
libc = ctypes.CDLL(None)
assert not libc.prctl(38, 1, 0, 0, 0)
assert not libc.prctl(22, 2, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0)
os.execvp(sys.argv[1], sys.argv[1:])
"""
MACHINES = {
    "root": ("overlay", ("unshare", "-Ur")),
    "ordinary user": ("overlay", ("unshare", "--map-user=1000", "--map-group=1000")),
    "docker": ("redirect", DOCKER),
    "sandbox": ("python", (*DOCKER, sys.executable, "-c", NO_SECCOMP)),
}
CHECK_SAMPLES = """
import json, sys
from tests.workloads.script.scripts import SAMPLES, results_of
for number, (name, *arguments) in enumerate(json.loads(sys.argv[1])):
    out = f"{sys.argv[2]}/{number}"
    results_of(SAMPLES / name, arguments=arguments, steps=10, out=out).assert_verified()
"""


@pytest.fixture(params=MACHINES)
def machine(request):
    """The protection that such a machine gets, and the words that start a command on one."""
    method, prefix = MACHINES[request.param]
    if not shutil.which("unshare") or run(*prefix, "true").code:
        pytest.skip("imitating other machines needs user namespaces")
    return method, prefix


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working folder with the user's files, some of which lie outside it."""
    work, elsewhere = tmp_path / "home/work", tmp_path / "home/elsewhere"
    names = ["ckpt.pt", "ckpt.safetensors", "by-shell", "out/best.pt", "out/metrics.jsonl"]
    names += [f"data/{name}" for name in (*"abcde", "sub/f")]
    for path in (*(work / name for name in names), elsewhere / "linked", elsewhere / "doomed"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")
    (work / "data/link").symlink_to(elsewhere / "linked")
    (work / "runs.db").touch()
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("ELSEWHERE", str(elsewhere))
    monkeypatch.chdir(work)
    return tmp_path / "home"


def contents(folder):
    """Return every path with its permissions, and every file with its bytes and its time."""
    return {
        path: (about.st_mode, path.is_file() and (path.read_bytes(), about.st_mtime_ns))
        for path in folder.rglob("*")
        if (about := path.lstat())
    }


def save_epochs(*epochs):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
    for epoch in epochs:
        torch.save({"model": model.state_dict(), "epoch": epoch}, f"out/epoch{epoch:03}.pt")


def test_scripts_that_write_get_a_verdict_and_change_nothing(machine, home, tmp_path):
    method, prefix = machine
    save_epochs(4, 5)
    before = contents(home)
    samples = [
        ["every_write.py", "train", *([] if method == "python" else ["shell"])],
        ["keeps_last_two.py", "100"],
        ["mkdir_once.py"],
    ]
    command = *prefix, sys.executable, "-c", CHECK_SAMPLES, json.dumps(samples), tmp_path
    finished = run(*command, cwd=Path.cwd())
    assert finished.code == 0, finished.err
    assert contents(home) == before
    every, pruning, once = (json.loads((tmp_path / n / "run.json").read_text()) for n in "012")
    assert {report["file_protection"] for report in (every, pruning, once)} == {method}
    expected = {"ckpt.pt": "changed", "data/c": "removed", "new/deep/copy": "created"}
    expected[str(home / "elsewhere/doomed")] = "removed"
    assert expected.items() <= every["attempted_writes"].items()
    expected = {"out/epoch004.pt": "removed", "out/best.pt": "changed"}
    assert expected.items() <= pruning["attempted_writes"].items()
    assert once["attempted_writes"] == {"runs/exp1": "created"}
    assert "tried to remove: out/epoch004.pt" in (tmp_path / "1/summary.md").read_text()


def test_a_check_that_is_killed_changes_nothing(machine, home, tmp_path):
    method, prefix = machine
    before, scratch = contents(home), tmp_path / "scratch"
    writer = [sys.executable, str(SAMPLES / "every_write.py")]
    writer += [] if method == "python" else ["shell"]
    script = f"{shlex.join(writer)} && echo written && sleep 600"
    command = [
        *prefix,
        *COMMAND,
        "run",
        "--device=cpu",
        f"--out={tmp_path}/out",
        "sh",
        "-c",
        script,
    ]
    log, variables = tmp_path / "out/script-output/1-eager.log", environment(TMPDIR=str(scratch))
    with subprocess.Popen(command, env=variables, start_new_session=True) as process:
        while not log.exists() or "written" not in log.read_text():
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        assert before.items() <= contents(home).items()  # Nothing waits to be put back.
        os.killpg(process.pid, signal.SIGKILL)
    for _ in range(400):
        if not list(scratch.glob("gradcheck-*")):
            break
        time.sleep(0.05)
    assert (contents(home), list(scratch.glob("gradcheck-*"))) == (before, [])


def test_a_save_that_is_cut_short_leaves_the_old_checkpoint(home):
    before = contents(home)
    results_of(SAMPLES / "slow_save.py", steps=3).assert_verified()
    assert contents(home) == before


def test_a_folder_may_be_renamed(home, tmp_path):
    body = 'os.rename("data", "moved"); assert "a" in os.listdir("moved"); train(graphed(mlp()))'
    before = contents(home)
    results_of(written(tmp_path, body)).assert_verified()
    assert contents(home) == before


def test_in_place_writes_to_the_real_files(cli, tmp_path):
    finished = cli("run", "--device=cpu", "--in-place", "touch", "made")
    assert ((tmp_path / "made").exists(), "not protected" in finished.out) == (True, True)


def test_a_compilers_cache_stays_but_not_one_that_is_the_users_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    Path("train.py").write_text("open('kernels/built', 'w'); open('built', 'w')")
    cli("run", "--device=cpu", sys.executable, "train.py")
    assert (Path("kernels/built").exists(), Path("built").exists()) == (True, False)


@pytest.mark.parametrize(("given", "seen"), [(None, "disabled"), ("offline", "offline")])
def test_weights_and_biases_is_off_unless_its_mode_is_set(cli, monkeypatch, given, seen):
    monkeypatch.setenv("WANDB_MODE", given) if given else monkeypatch.delenv("WANDB_MODE", False)
    cli("run", "--device=cpu", "printenv", "WANDB_MODE")
    assert Path("reports/run/script-output/1-eager.log").read_text() == f"{seen}\n"


@pytest.mark.parametrize("name", ["earlier-run/summary.md", "run.json", "cases.csv"])
def test_reports_do_not_replace_a_file_of_the_users(cli, name):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    finished = cli("run", "--device=cpu", "--out=.", "true")
    assert (finished.code, name in finished.err, Path(name).read_text()) == (2, True, "mine")


def test_a_script_may_write_a_file_with_the_name_of_a_report(cli):
    script = "sh", "-c", "echo mine > run.json"
    assert cli("run", "--device=cpu", "--out=.", *script).code == 3
    finished = cli("run", "--device=cpu", "--out=.", "--in-place", *script)
    assert (finished.code, Path("run.json").read_text()) == (2, "mine\n")
    assert "was left alone" in finished.err


@pytest.mark.parametrize(
    ("small", "script", "words"),
    [
        ("scratch", "head -c 1000000 /dev/zero > ckpt.pt", "set TMPDIR"),
        ("out", "seq 200000", "another --out"),
    ],
)
def test_a_full_disk_is_named(small, script, words, tmp_path):
    if not shutil.which("unshare") or run("unshare", "-Urm", "true").code:
        pytest.skip("mounting a small disk needs user namespaces")
    for name in ("scratch", "out", "work"):
        (tmp_path / name).mkdir()
    mount = (
        "unshare",
        "-Urm",
        "sh",
        "-c",
        f'mount -t tmpfs -o size=256k none ../{small} && exec "$@"',
    )
    check = *COMMAND, "run", "--device=cpu", "--out=../out", "sh", "-c", script
    variables = environment(TMPDIR=str(tmp_path / "scratch"))
    finished = run(*mount, "sh", *check, cwd=tmp_path / "work", env=variables)
    said = finished.out + finished.err
    assert (finished.code in (2, 3), words in said) == (True, True), said
    assert ("Traceback" in said, "--resume" in said) == (False, False), said
