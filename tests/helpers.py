import csv
import os
import subprocess
import sys
import textwrap
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from gradcheck_harness.core.config import load_plan
from gradcheck_harness.core.launch import Launch
from gradcheck_harness.core.reference import GRAPHED, Reference
from gradcheck_harness.judge.trainer import Assignment
from gradcheck_harness.process.pool import Pool
from gradcheck_harness.record.recorder import Recorder, Request
from gradcheck_harness.record.recording import Recording
from gradcheck_harness.sources.files import resolve

ROOT = Path(__file__).parents[1]
LAYERS = ROOT / "tests/data/layers.py"
LAUNCH_FILES = ROOT / "tests/data/launch"
SMALL = {"model": "linear", "hidden_size": 32, "seq_len": 8}
SMALL_FLAGS = ("--device", "cpu", "--model", "linear", "--hidden-size", "32", "--seq-len", "8")
ONE_CASE = ("--chunks", "1", "--microbatches", "2", "--layers", "2")
COMMAND = (sys.executable, "-m", "gradcheck_harness")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")


class Finished(NamedTuple):
    code: int
    out: str
    err: str


def environment(**extra):
    """Return variables with which a new Python finds this checkout."""
    path = [extra.pop("PYTHONPATH", ""), str(ROOT), os.environ.get("PYTHONPATH", "")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, path))), **extra}


def run(*command, cwd=ROOT, env=None):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env or environment(), capture_output=True, text=True
    )
    return Finished(done.returncode, done.stdout, done.stderr)


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def verdicts(folder):
    return {row["case"]: row["status"] for row in read_csv(Path(folder, "cases.csv"))}


def recording(*steps):
    """Return the recording of these gradients, given by name for each step."""
    made = Recording(1)
    recorder = Recorder(0, Request(range(1, len(steps) + 1)), made.receive)
    for gradients in steps:
        for name, gradient in gradients.items():
            recorder.add(name, "param_grad", gradient)
        recorder.end_step()
    recorder.finish()
    return made


def record(trainer, case, graphs=False, request=None):
    """Train a stack in this process, keeping every tensor unless a request says otherwise."""
    trainer.begin(case, Assignment(resolve(case.source), Launch({}, (), 0), lambda *_: None))
    run = GRAPHED if graphs else Reference().repeat  # The first eager run could be a stored one.
    return trainer.record(case, run, request or Request(range(1, case.steps + 1)))


def pattern(results):
    """Return the 27-case grid as three blocks of `.` for pass and `X` for fail."""
    marks = "".join({"pass": ".", "fail": "X"}.get(status, "?") for status in results.cases.status)
    return " ".join(marks[start : start + 9] for start in range(0, len(marks), 9))


def edited(folder, old, new, source="2.21.0"):
    """Return a copy of a release's graph.py with every `old` replaced."""
    text = resolve(source).content.decode()
    assert old in text
    path = Path(folder, "graph.py")
    path.write_text(text.replace(old, new))
    return path


def wrapped(folder, before="pass", after="pass", name="graph.py"):
    """Return a healthy graph.py that runs extra code around each capture."""
    wrapper = f"""
import ctypes, functools, itertools, os, time
_real = make_graphed_callables

@functools.wraps(_real)
def make_graphed_callables(modules, samples, **options):
    order = options.get("_order") or [1]
    chunks = max(order)
    microbatches, layers = order.count(1), len(modules) // chunks
{textwrap.indent(textwrap.dedent(before), "    ")}
    graphs = _real(modules, samples, **options)
{textwrap.indent(textwrap.dedent(after), "    ")}
    return graphs
"""
    path = Path(folder, name)
    path.write_bytes(resolve("installed").content + wrapper.encode())
    return path


def planted(folder, fault):
    """Return a graph.py that runs `fault` each time the first layer's weight has accumulated.

    The code sees `p`, `step` and `microbatch` (from 1), `last`, `fresh` (this microbatch's share),
    `other` (the second layer's weight) and a `memory` dictionary.
    """
    hook = f"""
p, other, calls, memory = modules[0].weight, modules[-1].weight, itertools.count(), {{}}
p.register_hook(lambda gradient: memory.update(fresh=gradient.clone()))

def hook(p):
    step, microbatch = (number + 1 for number in divmod(next(calls), microbatches))
    last, fresh = microbatch == microbatches, memory["fresh"]
{textwrap.indent(textwrap.dedent(fault), "    ")}

p.register_post_accumulate_grad_hook(hook)
"""
    return wrapped(folder, after=hook)


def unconfirmed(cases, device="cpu"):
    """Return each case's result, without the cost of repeating failures in fresh processes."""
    with Pool(device) as pool:
        pool.prepare(cases)
        results = pool.results(cases, confirm=False)
    return [results[case] for case in cases]


@cache
def shipped(config):
    """Return the plan of a shipped config. Covering its combinations takes seconds."""
    return load_plan(ROOT / f"configs/{config}.toml", {})


def git(folder, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True).strip()


def wait_for_lines(journal, count, process):
    while not journal.exists() or journal.read_bytes().count(b"\n") < count:
        assert process.poll() is None
        time.sleep(0.05)
