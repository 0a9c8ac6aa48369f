"""Code under test that crashes, hangs or poisons its process, and runs that are cut short."""

import json
import os
import signal
import subprocess
import time
import xml.etree.ElementTree as ElementTree
from types import SimpleNamespace

import psutil
import pytest

from gradcheck_harness import verify
from gradcheck_harness.core.failure import Crash
from gradcheck_harness.core.results import CaseResult
from gradcheck_harness.core.workload import make_case
from gradcheck_harness.devices import machine
from gradcheck_harness.process import pool, servers
from gradcheck_harness.process.confirm import SAMPLE, Confirmer
from gradcheck_harness.process.processes import Ready
from gradcheck_harness.report.folder import OutputFolder

from ..helpers import (
    COMMAND,
    ONE_CASE,
    SMALL,
    SMALL_FLAGS,
    environment,
    run,
    verdicts,
    wait_for_lines,
    wrapped,
)

OLD = (*SMALL_FLAGS, "--graph-source", "1.13.0", "--steps", "1")


def test_crashes_hangs_and_exceptions_cost_only_their_case(tmp_path, device):
    source = wrapped(
        tmp_path,
        before="""
        if (chunks, layers) == (1, 1) and microbatches == 1: ctypes.string_at(0)
        if (chunks, layers) == (2, 1) and microbatches == 4:
            os.abort() if os.fork() else time.sleep(600)  # the child holds the channel open
        if (chunks, layers) == (1, 1) and microbatches == 2: time.sleep(600)
        if (chunks, layers) == (1, 1) and microbatches == 4: raise ValueError("planted")
        if (chunks, layers) == (2, 1) and microbatches == 1: os._exit(7)
        if (chunks, layers) == (2, 1) and microbatches == 2: os.kill(os.getpid(), 9)
        """,
    )
    results = verify(graph_source=source, device=device, timeout=3, jobs=2, **SMALL)
    errors = results.cases.query("status != 'pass'")
    assert results.exit_code == 3
    assert set(errors.status) == {"error"}
    causes = [
        "SIGSEGV",
        "Timed out after 3 s at graph.py",
        "ValueError at graph.py",
        "status 7",
        "SIGKILL",
        "SIGABRT",
    ]
    for reason, cause in zip(errors.reason, causes, strict=True):
        assert cause in reason


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("misdeed", "cause"),
    [
        ("with torch.cuda.graph(torch.cuda.CUDAGraph()): samples[0][0].sum().item()", "capture"),
        ("torch.empty(1 << 40, device='cuda')", "OutOfMemoryError"),
        ("samples[0][0][torch.tensor([999], device='cuda')].sum().item()", "CUDA error"),
    ],
    ids=["illegal capture", "out of memory", "device assert"],
)
def test_a_cuda_error_costs_only_its_case(tmp_path, misdeed, cause):
    source = wrapped(
        tmp_path, before=f"if (chunks, microbatches, layers) == (3, 4, 2):\n    {misdeed}"
    )
    results = verify(graph_source=source, device="cuda", jobs=1, **SMALL)
    [error] = results.cases.query("status != 'pass'").itertuples()
    assert (results.exit_code, error.status, error.case[:8]) == (3, "error", "c3-m4-l2")
    assert cause in error.reason


def test_a_case_is_not_blamed_for_what_ran_before_it(tmp_path):
    source = wrapped(
        tmp_path,
        after="""
        if os.environ.get("POISONED"):
            modules[0].weight.register_hook(lambda gradient: 2 * gradient)
        os.environ["POISONED"] = "1"
        """,
    )
    results = verify(graph_source=source, chunks=1, device="cpu", jobs=1, strict=True, **SMALL)
    cases = results.cases
    assert (set(cases.status), results.exit_code) == ({"pass"}, 3)
    assert cases.reason.str.contains("passed in two fresh processes").sum() == 8


def test_a_large_group_of_like_failures_is_sampled():
    confirmer, failure = Confirmer(), CaseResult("", "fail", failure=Crash())
    cases = [make_case({"seed": seed}) for seed in range(10)]
    reviews = [confirmer.review(case, failure, fresh=False) for case in cases]
    assert [outcome for final, _ in reviews for outcome in final] == []
    sample = [case for _, again in reviews for case in again]
    assert len(sample) == SAMPLE
    final = [case for trial in sample for case, _ in confirmer.review(trial, failure, True)[0]]
    assert sorted(final, key=cases.index) == cases


def test_workers_spread_over_gpus_as_memory_allows(monkeypatch):
    gpus = [machine.Gpu("0", "small", 7 << 30), machine.Gpu("1", "large", 80 << 30)]
    monkeypatch.setattr(servers, "fork_server", lambda *_: SimpleNamespace(ready=Ready(gpus, {})))
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)

    def places(jobs):
        workers = pool.Pool(jobs=jobs)
        workers.prepare([make_case({})])
        return "".join(slot.gpu.id for slot in workers.scheduler._slots)

    assert (places(None), places(3)) == ("01011111", "010")


def stalled_run(tmp_path, launcher=(), **streams):
    """Start a run whose last case waits for a file, and return once only that one is left."""
    gate = tmp_path / "gate"
    source = wrapped(
        tmp_path,
        before=f"""
        with open({str(tmp_path / "log")!r}, "a") as log: log.write("ran\\n")
        while len(samples) == 1 and not os.path.exists({str(gate)!r}): time.sleep(0.05)
        """,
    )
    arguments = ["verify", *SMALL_FLAGS, "--graph-source", source, "--out", tmp_path / "out"]
    arguments += ["--chunks", "1"]
    process = subprocess.Popen(
        [*launcher, *COMMAND, *map(str, arguments)],
        cwd=tmp_path,
        env=environment(),
        **streams or {"stdout": subprocess.DEVNULL},
    )
    wait_for_lines(tmp_path / "out/journal.jsonl", 9, process)
    return process, psutil.Process(process.pid).children(recursive=True), arguments, gate.touch


def assert_all_end(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert len(processes) >= 2
    deadline = time.monotonic() + 30
    while any(map(running, processes)):
        assert time.monotonic() < deadline, "a process outlived the run"
        time.sleep(0.05)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_valid_reports_marked_incomplete(tmp_path, number):
    process, children, _, _ = stalled_run(tmp_path)
    process.send_signal(number)
    assert process.wait() == 3
    assert_all_end(children)
    out = tmp_path / "out"
    assert list(verdicts(out).values()) == ["pass"] * 8
    assert json.loads((out / "run.json").read_text())["complete"] is False
    assert "1 of 9 cases did not run" in (out / "summary.md").read_text()
    assert "incomplete" in ElementTree.parse(out / "junit.xml").find(".//error").get("message")


def test_a_closed_terminal_interrupts_the_run(tmp_path):
    window, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    # Nothing reads this terminal, so a progress bar that is redrawn would fill it.
    launcher = "env", "--default-signal=HUP", "TERM=dumb", "setsid", "--ctty"
    process, children, _, _ = stalled_run(tmp_path, launcher, **streams)
    os.close(terminal)
    os.close(window)
    while process.poll() is None:  # A shell repeats the signal that the kernel has sent.
        time.sleep(0.01)
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 3
    assert_all_end(children)
    assert "1 of 9 cases did not run" in (tmp_path / "out/summary.md").read_text()


def test_under_nohup_the_run_goes_on(tmp_path):
    process, _, _, open_gate = stalled_run(tmp_path, ["nohup"])
    process.send_signal(signal.SIGHUP)
    open_gate()
    assert process.wait() == 0
    assert list(verdicts(tmp_path / "out").values()) == ["pass"] * 9


def test_resume_after_kill_runs_only_what_is_missing(cli, tmp_path):
    process, children, arguments, open_gate = stalled_run(tmp_path)
    process.kill()
    process.wait()
    assert_all_end(children)
    assert json.loads((tmp_path / "out/run.json").read_text())["complete"] is False
    with (tmp_path / "out/journal.jsonl").open("a") as journal:
        journal.write('{"position":0,"case":"cut sh')
    open_gate()
    (tmp_path / "log").unlink()
    assert cli(*arguments, "--resume").code == 0
    assert (tmp_path / "log").read_text() == "ran\n"
    assert list(verdicts(tmp_path / "out").values()) == ["pass"] * 9


def test_a_killed_fork_server_is_replaced(tmp_path):
    process, children, _, open_gate = stalled_run(tmp_path)
    [server] = psutil.Process(process.pid).children()
    server.kill()
    assert_all_end(children)
    open_gate()
    assert process.wait() == 0
    assert list(verdicts(tmp_path / "out").values()) == ["pass"] * 9


def test_a_reader_that_leaves_changes_neither_exit_code_nor_reports(tmp_path):
    command = [*COMMAND, "verify", *SMALL_FLAGS, *ONE_CASE]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), **pipes) as process:
        process.stdout.close()
    assert (process.returncode, *verdicts(tmp_path / "reports/latest").values()) == (0, "pass")


@pytest.mark.parametrize("module", ["typer", "rich"])
def test_ctrl_c_during_the_imports_exits_130(tmp_path, module):
    (tmp_path / f"{module}.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    finished = run(*COMMAND, "verify", cwd=tmp_path, env=environment(PYTHONPATH=tmp_path))
    assert (finished.code, finished.err.strip()) == (130, "")


def test_a_file_of_many_factories_is_loaded_once_before_the_run(tmp_path):
    (tmp_path / "many.py").write_text(
        "open('loads', 'a').write('x')\n" + "".join(f"def f{n}(spec): ...\n" for n in range(540))
    )
    with pool.Pool("cpu", folder=tmp_path) as workers:
        workers.on_load = (announced := []).append
        info = workers.prepare([make_case({"model": f"many.py:f{n}"}) for n in range(540)])
    assert (len(info.model_files), announced) == (540, ["many.py"])
    assert (tmp_path / "loads").read_text() == "x"


def test_resume_refuses_results_of_anything_else(cli, tmp_path):
    source, model = wrapped(tmp_path), tmp_path / "model.py"
    model.write_text("import torch\ndef f(spec): return torch.nn.LayerNorm(spec.hidden_size)\n")
    arguments = ["verify", "--device", "cpu", "--model", "model.py:f", "--graph-source", source]
    arguments += [*ONE_CASE, "--resume"]
    assert cli(*arguments).code == 0
    journal = tmp_path / "reports/latest/journal.jsonl"
    for file, named in (
        (source, "the code of"),
        (model, "the model file of"),
        (journal, "torch ("),
    ):
        saved = file.read_text()
        file.write_text(
            saved.replace('"torch":"', '"torch":"0.') if file == journal else saved + "\n"
        )
        refused = cli(*arguments)
        assert (refused.code, named in refused.err) == (2, True)
        file.write_text(saved)
    assert "not in this grid" in cli(*arguments, "--seed", "1").err
    assert list(verdicts("reports/latest").values()) == ["pass"]


def test_every_way_to_run_gives_the_verdicts_of_a_serial_run(cli):
    assert cli("verify", *OLD, "--jobs", "1", "--out", "serial").code == 1
    serial = list(verdicts("serial").items())

    stopped = cli("verify", *OLD, "--fail-fast", "--out", "resumed")
    assert (stopped.code, "incomplete" in stopped.out) == (1, True)
    cli("verify", *OLD, "--jobs", "3", "--resume", "--out", "resumed")
    assert list(verdicts("resumed").items()) == serial

    for index in "123":
        cli("verify", *OLD, "--shard", f"{index}/3", "--out", index)
    assert "missing shards: 2/3" in cli("report", "1", "3", "--out", "merged").out
    assert "incomplete" not in cli("report", "merged", "2", "1", "--out", "merged").out
    assert list(verdicts("merged").items()) == serial


def test_a_missing_shard_or_a_foreign_one_is_never_a_pass(cli):
    for index, seed in (("1", 0), ("2", 1)):
        flags = ("--chunks", "1", "--layers", "1", "--seed", seed, "--shard", f"{index}/2")
        assert cli("verify", *SMALL_FLAGS, *flags, "--out", index).code == 0
    assert cli("report", "1", "--out", "merged").code == 3
    assert "differ in their grid" in cli("report", "1", "2", "--out", "merged").err


def test_two_runs_cannot_share_a_folder(cli, tmp_path):
    with OutputFolder(tmp_path / "out"):
        assert "another run is writing" in cli("verify", *SMALL_FLAGS, "--out", "out").err


def test_a_run_deletes_no_file_that_it_did_not_write(cli, tmp_path):
    for name in ("notes.txt", "summary.md"):
        (tmp_path / name).write_text("mine")
    arguments = ("verify", *SMALL_FLAGS, *ONE_CASE, "--out", ".")
    assert "summary.md is not from gradcheck" in cli(*arguments).err
    (tmp_path / "summary.md").rename(tmp_path / "repro.py")
    assert (cli(*arguments).code, cli(*arguments).code) == (0, 0)
    assert "repro.py is not from gradcheck" in cli("shrink", "--case", "c1-m1-l1", "--out", ".").err
    assert [(tmp_path / name).read_text() for name in ("notes.txt", "repro.py")] == ["mine"] * 2


def test_bad_input_leaves_earlier_reports_alone(cli):
    cli("verify", *SMALL_FLAGS, *ONE_CASE)
    assert cli("verify", "--device", "cpu", "--model", "absent.py:f").code == 2
    assert list(verdicts("reports/latest").values()) == ["pass"]
