"""What `gradcheck run` costs a script: `step` for time and device memory, `host` for host memory.

`origin` plants a fault, and compares the device memory of the runs that locate it with that of the
first runs. It and `step` need a GPU with 60 GB. They train a transformer of a billion
parameters on 16,384 tokens.
"""

import argparse
import atexit
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

_WARM_UP_STEPS, _TIMED_STEPS = 3, 20


def train(size: str, steps: int, how: str) -> None:
    """Train a graphed transformer, and print its step time and device memory as JSON."""
    import torch
    from torch import nn

    if how == "deterministic":
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    width, depth, batch = (2048, 20, (8, 2048)) if size == "large" else (64, 4, (2, 16))
    torch.set_default_device(device := "cuda" if torch.cuda.is_available() else "cpu")
    layers = [
        nn.TransformerEncoderLayer(width, 16, 4 * width, 0.0, batch_first=True, norm_first=True)
        for _ in range(depth)
    ]
    if how == "faulty":
        layers[depth // 2].dropout.forward = lambda x: x * (1.0 if step < 2 else 0.9)  # type: ignore[method-assign,assignment]
        atexit.register(lambda: print(torch.cuda.max_memory_reserved() >> 20))
    model, step = nn.Sequential(*layers), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    with torch.autocast(device, torch.bfloat16, enabled=size == "large", cache_enabled=False):
        torch.cuda.make_graphed_callables(model, (torch.zeros(*batch, width),))
    for step in range(steps):
        if step == _WARM_UP_STEPS:
            torch.cuda.synchronize()
            started = time.perf_counter()
        optimizer.zero_grad()
        model(torch.randn(*batch, width)).square().mean().backward()
        optimizer.step()
    torch.cuda.synchronize()
    figures = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "step_ms": round(1000 * (time.perf_counter() - started) / (steps - _WARM_UP_STEPS), 1),
        "device_mb": torch.cuda.max_memory_reserved() >> 20,
    }
    print(json.dumps(figures))


def measure(size: str, steps: int, how: str) -> dict[str, float]:
    """Return the script's own figures, and the peak resident memory of all processes together."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "printed.log")
        command = [sys.executable, __file__, "train", size, str(steps), how]
        if how == "recorded":
            command = [sys.executable, "-m", "gradcheck_harness", "run", "--out", folder, *command]
        cublas = {} if how == "bare" else {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
        with out.open("w") as printed:
            process, peak = psutil.Popen(command, env=os.environ | cublas, stdout=printed), 0
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
        print(out.read_text(), end="", file=sys.stderr)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        log = Path(folder, "script-output/2-graphed.log") if how == "recorded" else out
        return {**json.loads(log.read_text().splitlines()[-1]), "host_mb": peak >> 20}


def locate_a_fault() -> None:
    """Print the module to which a planted fault is traced, and each run's device memory."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "train", "large", "5", "faulty"]
        subprocess.run(
            [sys.executable, "-m", "gradcheck_harness", "run", "--out", folder, *command]
        )
        [row] = csv.DictReader(Path(folder, "cases.csv").read_text().splitlines())
        print(f"Planted in 10.dropout, and traced to {row['module'] or 'no module'}.")
        for log in sorted(Path(folder, "script-output").iterdir()):
            print(f"{log.stem}: {log.read_text().split()[-1]} MB")


def main() -> None:
    """Run the chosen measurement, and print its figures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["step", "host", "origin"])
    if (what := parser.parse_args().what) == "origin":
        return locate_a_fault()
    if what == "host":
        short, long = (measure("small", steps, "recorded")["host_mb"] for steps in (30, 1000))
        print(f"30 steps: {short} MB. 1,000 steps: {long} MB, {long / short:.2f} times that.")
        return None
    for how in ("bare", "deterministic", "recorded"):
        print(how, measure("large", _WARM_UP_STEPS + _TIMED_STEPS, how), flush=True)
    return None


if __name__ == "__main__" and sys.argv[1:2] == ["train"]:
    train(sys.argv[2], int(sys.argv[3]), sys.argv[4])
elif __name__ == "__main__":
    main()
