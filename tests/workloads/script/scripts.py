"""Checking edited copies of the example scripts, without the seconds that a new Python takes."""

import runpy
import sys
import textwrap
from functools import partial
from pathlib import Path

from gradcheck_harness import verify_training

from ...helpers import ROOT

EXAMPLES = ROOT / "examples/scripts"
SAMPLES = ROOT / "tests/data/scripts"
SETUP = """\
import os, sys, time
import torch
from torch import nn
graphs = "--eager" not in sys.argv
device = "cuda" if torch.cuda.is_available() else "cpu"
def draw(*shape): return torch.randn(*shape, device=device)
def mlp(*middle): return nn.Sequential(nn.Linear(8, 8), *middle, nn.Linear(8, 4)).to(device)
def graphed(model): return torch.cuda.make_graphed_callables(model, (torch.ones(5, 8).to(device),))
def loss(model): return model(draw(5, 8)).square().mean()
def capture(work):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph
def train(model, steps=4, optimizer=None, each=lambda step: None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss(model).backward()
        each(step)
        optimizer.step()
"""


def edited(folder, name, *edits):
    """Return a copy of an example, with each pair of texts replaced."""
    text = (EXAMPLES / f"{name}.py").read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    (path := Path(folder, "train.py")).write_text(text)
    return path


def written(folder, *parts):
    text = SETUP + "".join(map(textwrap.dedent, parts))
    (path := Path(folder, "train.py")).write_text(text)
    return path


def line_of(path, text):
    lines = path.read_text().splitlines()
    return f"train.py:{max(n for n, line in enumerate(lines, 1) if text in line)}"


def _run(path, arguments, eager_arguments, graphs):
    sys.argv = [path, *(arguments if graphs else eager_arguments)]
    sys.path.insert(0, str(Path(path).parent))
    runpy.run_path(path, run_name="__main__")


def results_of(path, device="cpu", arguments=(), eager_arguments=None, **options):
    train = partial(_run, str(path), arguments, eager_arguments or [*arguments, "--eager"])
    return verify_training(train, device=device, **options)


def verdict(path, device="cpu", **options):
    [case] = results_of(path, device, **options).cases.itertuples()
    return case


def alone(path, device="cpu", arguments=(), **options):
    """Check a script with no second command, as `gradcheck run` does without `--eager`."""
    return verify_training(partial(_run, str(path), arguments, (), True), device=device, **options)
