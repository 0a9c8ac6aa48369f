"""How long `gradcheck run` takes to answer.

`ratio` compares a pass and an explained failure with the script's own time. `tensors` times a
failure in which every one of more and more parameters is wrong.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from statistics import median

_REPEATS = 3
_CAUSE = "was None before a backward"


def train(parameters: int, mode: str) -> None:
    """Train for eight steps. In mode `faulty`, each gradient aliases a buffer of the graph."""
    import torch
    from torch import nn

    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    model = nn.Sequential(*(nn.LayerNorm(16) for _ in range(parameters // 2)))
    optimizer = torch.optim.AdamW(model.parameters())
    if mode != "alone" or torch.cuda.is_available():  # Only a check can emulate graphs.
        torch.cuda.make_graphed_callables(model, (torch.randn(4, 16),))
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for _ in range(8):
        optimizer.zero_grad(set_to_none=mode == "faulty")
        for batch in torch.randn(2, 4, 16):
            (model(batch) - batch.flip(1)).square().mean().backward()
        optimizer.step()


def seconds(parameters: int, mode: str) -> float:
    """Return the time of the script or of its check, and make sure of the verdict."""
    command = [sys.executable, __file__, "train", str(parameters), mode]
    with tempfile.TemporaryDirectory() as out:
        if mode != "alone":
            command = [sys.executable, "-m", "gradcheck_harness", "run", "--out", out, *command]
        started = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        elapsed = time.perf_counter() - started
    is_explained = done.returncode == 1 and _CAUSE in " ".join(done.stdout.split())
    if not (is_explained if mode == "faulty" else done.returncode == 0):
        sys.exit(f"The {mode} script did not get its verdict:\n{done.stdout}{done.stderr}")
    return elapsed


def main() -> None:
    """Print the figures of one benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["ratio", "tensors"])
    if parser.parse_args().what == "tensors":
        for count in (200, 1000, 2000):
            print(f"{count} parameters: {seconds(count, 'faulty'):.1f} s")
        return
    modes = "alone", "healthy", "faulty"
    rounds = [[seconds(8, mode) for mode in modes] for _ in range(_REPEATS)]
    alone, *checks = map(median, zip(*rounds, strict=True))
    print(f"The script alone: {alone:.1f} s")
    for name, check in zip(("A pass", "An explained failure"), checks, strict=True):
        print(f"{name}: {check:.1f} s, {check / alone:.1f} times as long")


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(int(sys.argv[2]), sys.argv[3])
    else:
        main()
